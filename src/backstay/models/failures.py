"""Classifies a provider's error, and formats it without revealing a secret. It does no I/O."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backstay.core.errors import BadKey, ContextOverflow, ModelError, UnknownModel
from backstay.core.messages import storable

MAX_DELAY = 300
MAX_ERROR_BYTES = 64 * 1024
_MAX_QUOTE = 600
# These statuses mean that a request was rejected before any work. Any other, such as a 408 or a 502, may come after the
# model has done the work.
_REJECTED_STATUSES = {
    301,
    302,
    307,
    308,
    400,
    401,
    402,
    403,
    404,
    405,
    406,
    407,
    410,
    411,
    413,
    414,
    415,
    422,
    429,
    431,
    529,
}
# A 503 may come from a gateway after a reset. It proves that no work was done only if it has the model server's own
# words for being overloaded.
_NO_CAPACITY = r"overloaded|high demand|over capacity|loading model"
# A filter or a parser that fails on what the model wrote is reported with those statuses too.
_AFTER_WORK = r"content[ _](filter|management|policy)|guardrail|moderation|output (was )?blocked|inspection_?failed"

_OVERFLOW = (
    r"context_length_exceeded|exceeds? (the )?(model's )?(available |maximum )?context|prompt (is )?too long"
    r"|number of tokens allowed|maximum (context|prompt) length|exceed_context_size|too_many_prompt_tokens"
    r"|reduce the length of the messages|too large for model with|greater than the context length"
    r"|exceeded model token limit|context window exceeds limit|request_too_large|context_?window_?exceeded"
    r"|(上下文|输入|prompt).{0,20}(超过|超出|超长|过长)|(超过|超出).{0,20}(上下文|最大长度)"
)
# Any other wording of an overflow names the size of the input or of the window, and says that it is too much.
_INPUT_SIZE = (
    r"context[ _-]?(length|window|size|limit|overflow)|\bn_ctx|max(imum)?[ _](model|seq\w*)[ _]len"
    r"|(input|prompt|sequence|message|conversation)s?`?[ _](length|tokens?|size)|token (count|limit)"
    r"|(input|prompt|conversation|messages|history)\b[^.]{0,40}(too (long|large|big)|\d tokens)"
    r"|too many (\w+ )?tokens|(number of|total) tokens|tokens in (the |your )?(prompt|input|messages)"
)
_TOO_MUCH = (
    r"exceed|too (long|large|big|many)|(longer|larger|greater|more|less) than|overflow|\bonly \d|not enough|surpass"
    r"|(should|must) (be|have) (\[|<|at most|within|between|under)|(not|n't) fit|(over|above|beyond) the"
    r"|context \w+ (\w+ )?reached|limit (is|of)|max(imum)?( size)?( is|:)"
)
_OTHER_SIZE = (
    r"image|tools[.\[]|string_above_max_length|daily|monthly|quota|^(?!.*(input|prompt|messages)).*max_\w*tokens"
)
_RATE_LIMIT = r"rate[ _-]?limit|(tokens|requests) per (sec|min|hour|day)|\b[TR]P[MD]\b|throttl"
# A model server that fails to load an image or a schema may answer 500, before it has done any work.
_NO_SUCH_INPUT = r"image input|mmproj|(load|decode|process) (the |input )?image|schema conversion failed"
_BAD_KEY = r"api[ _-]?key[ _](not valid|invalid|expired)|(invalid|incorrect)[ _](x-)?api[ _-]?key|authentication_error"
_UNKNOWN_MODEL = (
    r"model_not_found|deploymentnotfound|model_decommissioned|(invalid|unknown|no such)[ _]model|not a valid model"
    r"|model not exist|\bmodel\b.{0,120}(does not exist|not found)"
)
# Most of these come as a 429, like a limit that soon passes.
_NO_CREDIT = (
    r"insufficient_quota|credit[ _]balance|insufficient (balance|credits)|billing_(error|hard_limit)"
    r"|(spend|usage)_limit_(exceeded|reached)|specified .{0,20}usage limits|exceeded_current_quota"
)
_NEVER_FITS = r"request too large for|requires --jinja"
_NO_TOOLS = r"not support tools|tool (use|calling) is not supported|requires --jinja|enable-auto-tool-choice"
_INVALID = (
    r"invalid_(request|argument|prompt)|permission_error|content_filter|(content|bio)_policy|policy_violation"
    r"|data_residency|(invalid|unsupported|empty)_(base64_)?image|image_(file_)?(too_|parse_)"
)
# The first remedy whose pattern matches the provider's message is used.
_REMEDIES = {
    r"reasoning_effort.{0,200}/v1/responses": "Name the model openai:NAME, or azure:NAME with the resource's endpoint.",
    r"verified to generate reasoning summar": 'Or use Model(..., options={"reasoning": {"summary": None}}).',
    _NO_TOOLS: 'Turn on tool calling at the server, or use Model(..., tools="text").',
}
_STALE_REASONING = (
    r"signature.{0,20}thinking|thinking.{0,80}(cannot be modified|but found)|must start with a thinking block"
    r"|thought[ _]?signature|invalid_encrypted_content|without its required|bound to a different conversation"
)


@dataclass(frozen=True)
class Fault:
    """An error as the provider gave it. `status` is None if it came inside a response that began well."""

    status: int | None
    message: str
    fields: dict[str, Any]

    @classmethod
    def read(cls, error: object, status: int | None = None) -> "Fault":
        if isinstance(error, bytes):
            error = error[:MAX_ERROR_BYTES].decode(errors="replace")
            try:
                error = json.loads(error)
            except (ValueError, RecursionError):
                error = re.sub(r"<[^<>]*>", " ", str(error))
        if isinstance(error, list) and error:
            error = error[0]
        if isinstance(error, dict) and isinstance(error.get("error"), dict):
            error = {"usage": error["usage"], **error["error"]} if error.get("usage") else error["error"]
        if not isinstance(error, dict):
            return cls(status, str(error), {})
        message = str(error.get("message") or error.get("error") or error.get("detail") or error)
        if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter's upstream.
            message += f": {metadata['raw']}"
        return cls(status, message, error)

    def says(self, pattern: str) -> bool:
        """Return whether the error's labels or its message match the pattern."""
        labels = [self.fields.get(name, "") for name in ("code", "type", "status")]
        if isinstance(details := self.fields.get("details"), dict):  # Anthropic's finer code.
            labels.append(details.get("error_code"))
        return bool(re.search(pattern, " ".join([*(str(each)[:100] for each in labels), self.message[:4000]]), re.I))

    @property
    def code(self) -> int | None:
        """The HTTP status, or the one that an error inside a stream names."""
        named = (self.status, self.fields.get("status_code"), self.fields.get("code"))
        code = next((int(code) for code in map(str, named) if re.fullmatch("[1-5][0-9][0-9]", code)), None)
        return code or (429 if self.says("rate_limit") else None)

    @property
    def is_unserved(self) -> bool:
        """Whether the error proves that the model did no work on the request."""
        shows_work = self.fields.get("usage") or self.fields.get("failed_generation") or self.says(_AFTER_WORK)
        if self.status is None or shows_work:
            return False
        is_overloaded = self.status == 503 and bool(self.fields) and self.says(_NO_CAPACITY)
        lacks_feature = self.status == 500 and self.says(f"{_NO_TOOLS}|{_NO_SUCH_INPUT}")
        return self.status in _REJECTED_STATUSES or is_overloaded or lacks_feature

    @property
    def is_rate_limit(self) -> bool:
        """Whether a limit on the account's rate was met. Groq reports one as a 413."""
        return self.code == 429 or self.says(_RATE_LIMIT)

    @property
    def is_overflow(self) -> bool:
        """Whether the request does not fit the model's window, in any server's words."""
        if self.is_rate_limit or self.is_out_of_credit or self.code == 402:
            return False
        if self.code == 413 or self.says(_OVERFLOW):
            return True
        return self.code != 403 and self.says(_INPUT_SIZE) and self.says(_TOO_MUCH) and not self.says(_OTHER_SIZE)

    @property
    def blames_request(self) -> bool:
        """Whether something in the request is at fault, and not the key, the account or the server."""
        if self.says(_BAD_KEY) or self.is_out_of_credit:
            return False
        if self.code in (404, 500):  # OpenRouter finds no endpoint for an image.
            return self.says(_NO_SUCH_INPUT)
        return self.code in (400, 413, 415, 422) or (self.code is None and self.says(_INVALID))

    @property
    def is_stale_reasoning(self) -> bool:
        """Whether the request would succeed without the signed or encrypted reasoning of earlier turns."""
        return self.status == 400 and self.is_unserved and self.says(_STALE_REASONING)

    @property
    def is_out_of_credit(self) -> bool:
        """Whether credit or quota is used up. Google names a daily quota only in the details, and asks for a short
        wait.
        """
        return self.says(_NO_CREDIT) or bool(re.search(r"'quotaId': '\w{0,99}PerDay", str(self.fields.get("details"))))

    @property
    def malformed_call(self) -> str:
        """The description of an invalid tool call, or "". Groq checks calls itself, and reports one as an error."""
        if self.fields.get("code") not in ("tool_use_failed", "output_parse_failed", "json_validate_failed"):
            return ""
        return f"{self.message} The attempt was: {self.fields.get('failed_generation', '')}"


@dataclass(frozen=True)
class ErrorFormatter:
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
        status, code = fault.status, fault.code
        refused = fault.is_unserved
        summary = f"{self.model} answered {f'HTTP {status}' if status else 'with an error'}"
        summary += f': "{words}".' if (words := self.quote(fault.message)) else "."
        is_client_error = code is None or (400 <= code < 500 and code != 429)
        if code == 401 or (is_client_error and fault.says(_BAD_KEY)):
            remedy = self.withheld_key or f"Check {self.key_source}."
            return BadKey(f"{summary} {remedy}", refused=refused)
        if fault.is_overflow:
            return ContextOverflow(f"{summary} Send less, or use a model with a larger window.", refused=refused)
        if (
            is_client_error
            and not fault.says(_NO_TOOLS)
            and (fault.says(_UNKNOWN_MODEL) or (code == 404 and fault.says("model")))
        ):
            return UnknownModel(f"{summary} Check the model's name, and that your key may use it.", refused=refused)
        retryable = (code in (408, 409, 429) or code >= 500) if code else not fault.says(_INVALID)
        retryable = retryable and not (fault.is_out_of_credit or fault.says(_NEVER_FITS))
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
        delay = _delay(fault, headers) if retryable else None
        if delay and delay > MAX_DELAY:
            remedy = f"It asks for a wait of {delay:,.0f} s. Resume the run then, or add a fallback model."
            return ModelError(f"{summary} {remedy}", retry_after=delay, refused=refused)
        remedy = self._remedy(fault, retryable)
        return ModelError(f"{summary} {remedy}", retryable=retryable, retry_after=delay, refused=refused)

    def _remedy(self, fault: Fault, retryable: bool) -> str:
        if remedy := next((remedy for words, remedy in _REMEDIES.items() if fault.says(words)), None):
            return remedy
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
