"""Turns a provider's error into a `ModelError` that names a remedy and reveals no secret. It does no I/O."""

import re
import time
from collections.abc import Mapping, Sequence

import msgspec

from backstay.core.errors import BadKey, ContextOverflow, ModelError, UnknownModel
from backstay.core.messages import storable
from backstay.models.failures import MAX_ERROR_BYTES, Fault

MAX_DELAY = 300
_MAX_QUOTE = 600
# The first remedy whose pattern matches the provider's message is used.
_REMEDIES = {
    r"reasoning_effort.{0,200}/v1/responses": "Name the model openai:NAME, or azure:NAME with the resource's endpoint.",
    r"verified to generate reasoning summar": 'Or use Model(..., options={"reasoning": {"summary": None}}).',
}


class ErrorFormatter(msgspec.Struct, frozen=True):
    """Builds the error messages for one attempt."""

    model: str
    place: str
    key_source: str
    secrets: Sequence[str]
    withheld_key: str = ""  # Why the key in the environment was not sent, and what to do about it.

    def quote(self, text: str, limit: int = _MAX_QUOTE) -> str:
        """Return a server's text on one short line, without secrets or the pieces of them that providers echo."""
        text = storable(text[:MAX_ERROR_BYTES])
        for secret in sorted(filter(None, self.secrets), key=len, reverse=True):
            pattern = re.escape(secret)
            text = re.sub(pattern if len(secret) >= 8 else rf"(?<!\w){pattern}(?!\w)", "[hidden]", text)

        def hide(word: re.Match[str]) -> str:
            ends = word[0][:8], word[0][-8:]
            return "[hidden]" if "***" in word[0] or any(e in s for e in ends for s in self.secrets) else word[0]

        text = " ".join("".join(c if c.isprintable() else " " for c in re.sub(r"[\w*-]{8,}", hide, text)).split())
        return text if len(text) <= limit else text[:limit] + "…"

    def error(self, fault: Fault, headers: Mapping[str, str]) -> ModelError:
        """Return the ModelError for a provider's error, with whether to retry and how to fix it."""
        status = fault.status
        refused = fault.is_unserved
        summary = f"{self.model} answered {f'HTTP {status}' if status else 'with an error'}"
        summary += f': "{words}".' if (words := self.quote(fault.message)) else "."
        if fault.is_bad_key:
            remedy = self.withheld_key or f"Check {self.key_source}."
            return BadKey(f"{summary} {remedy}", refused=refused)
        if fault.is_overflow:
            return ContextOverflow(f"{summary} Send less, or use a model with a larger window.", refused=refused)
        if fault.is_unknown_model:
            return UnknownModel(f"{summary} Check the model's name, and that your key may use it.", refused=refused)
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), fault.is_transient)
        delay = _delay(fault, headers) if retryable else None
        if delay and delay > MAX_DELAY:
            remedy = f"It asks for a wait of {delay:,.0f} s. Resume the run then, or add a fallback model."
            return ModelError(f"{summary} {remedy}", retry_after=delay, refused=refused)
        remedy = self._remedy(fault, retryable)
        return ModelError(f"{summary} {remedy}", retryable=retryable, retry_after=delay, refused=refused)

    def _remedy(self, fault: Fault, retryable: bool) -> str:
        if remedy := next((remedy for words, remedy in _REMEDIES.items() if fault.says(words)), None):
            return remedy
        if fault.lacks_tools:
            return 'Turn on tool calling at the server, or use Model(..., tools="text").'
        if fault.code == 402 or fault.is_out_of_credit:
            return "Add credit to the account, or raise its quota."
        if fault.is_rate_limit:
            return "Lower max_concurrent_requests or the size of the request, or raise the account's rate limit."
        if fault.code == 403:
            return self.withheld_key or f"Check that {self.key_source} may use this model from here."
        if fault.code in (404, 405) or 300 <= (fault.code or 0) < 400:
            return f"Check base_url: the request went to {self.place}, and redirects are not followed."
        return "Try again later, or add a fallback model." if retryable else "Check the model's settings and the tools."


def _delay(fault: Fault, headers: Mapping[str, str]) -> float | None:
    """Return the seconds that the provider asks the client to wait, if it says."""
    if match := re.fullmatch(r"\d{1,12}(\.\d+)?", headers.get("retry-after-ms", "")):
        return float(match[0]) / 1000
    if match := re.fullmatch(r"\d{1,12}(\.\d+)?", after := headers.get("retry-after", "")):
        return float(match[0])
    if after:
        from email.utils import mktime_tz, parsedate_tz

        try:
            if date := parsedate_tz(after):
                return max(0, mktime_tz(date) - time.time())
        except (ValueError, OverflowError):
            pass
    match = re.search(r"'retryDelay': '(\d{1,12}(\.\d+)?)s'", str(fault.fields.get("details")))
    return float(match[1]) if match else None
