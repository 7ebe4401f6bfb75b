"""Works out from a provider's refusal what to leave out, so that the request can be sent again. It does no I/O.

Only what a request can do without is conceded. A limit on the output may be lowered but is never removed, and what
the user put in `options` is left alone.
"""

from backstay.models.failures import Fault
from backstay.models.negotiation import output_limit, tools
from backstay.models.negotiation.draft import ConcessionDraft
from backstay.models.negotiation.files import RefusedFiles
from backstay.models.negotiation.settings import RefusedSettings
from backstay.models.wire import Json

__all__ = ["MAX_RESENDS", "ConcessionDraft", "Negotiation"]

MAX_RESENDS = 16


class Negotiation:
    """Adds to a draft what each refusal of its request calls for."""

    def __init__(self, draft: ConcessionDraft) -> None:
        self._draft = draft
        self._settings = RefusedSettings(draft)
        self._files = RefusedFiles(draft)

    def concede(self, fault: Fault, settings: Json) -> bool:
        """Concede what the refusal of a request with these settings calls for. Return False if nothing would help."""
        draft = self._draft
        if fault.is_rate_limit:
            return output_limit.fit_rate_limit(draft, fault, settings)
        if fault.code == 402:
            return output_limit.fit_credit(draft, fault)
        if not fault.blames_request:
            return False
        if fault.code == 413 or fault.says("request_too_large"):
            return self._files.send_fewer_bytes(fault)
        if fault.is_overflow:
            return False
        self._settings.restore_settings(fault)
        return (
            self._settings.change_reasoning_field(fault)
            or self._settings.move_instructions(fault)
            or tools.simplify_named_tool(draft, fault)
            or self._settings.drop_setting(fault, settings)
            or output_limit.change_output_limit(draft, fault, settings)
            or tools.simplify_all_tools(draft, fault)
            or self._files.omit_files(fault)
            or tools.suspect_tools(draft, fault)
        )

    def concede_once(self, fault: Fault, settings: Json) -> bool:
        """Concede for a refusal that may have been charged. Each try costs, so no file is singled out by guessing."""
        if not fault.blames_request or fault.is_overflow or fault.is_rate_limit:
            return False
        return self._files.omit_newest(fault) or (fault.status is None and self._settings.drop_setting(fault, settings))
