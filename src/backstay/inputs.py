"""The limits on what a runtime is given, and the checks and ids that it uses, for programs that take input early."""

from backstay.core import budget
from backstay.core.budget import check_amount
from backstay.core.forms import filled_in as check_form_answer
from backstay.core.names import check_name, new_id
from backstay.engine import inputs
from backstay.engine.inputs import text, whole_number
from backstay.engine.titles import cleaned as check_title
from backstay.engine.views import root_of
from backstay.memory.service import MAX_HITS
from backstay.users.service import SESSION_SECONDS

__all__ = [
    "DEFAULT_STEPS",
    "MAX_ATTACHMENTS",
    "MAX_HITS",
    "MAX_TEXT",
    "SESSION_SECONDS",
    "check_amount",
    "check_form_answer",
    "check_name",
    "check_title",
    "new_id",
    "root_of",
    "text",
    "whole_number",
]

DEFAULT_STEPS = budget.DEFAULT_STEPS
"""How many steps a run may take unless its budget says otherwise."""
MAX_ATTACHMENTS = inputs.MAX_ATTACHMENTS
"""The most attachments that one prompt may have."""
MAX_TEXT = inputs.MAX_TEXT
"""The most characters that a prompt or a message may have."""
