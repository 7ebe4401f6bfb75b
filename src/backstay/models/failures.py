"""Reads a provider's error, and says what kind it is. It does no I/O."""

import json
import re
from typing import Any

import msgspec

from backstay.models import overflows

MAX_ERROR_BYTES = 64 * 1024
_MAX_READ = 4000
# These statuses mean that a request was rejected before any work. Any other, such as a 408 or a 502, may come after the
# model has done the work.
_REJECTED_STATUSES = {301, 302, 307, 308, *range(400, 408), 410, 411, 413, 414, 415, 422, 429, 431, 529}
# A 503 may come from a gateway after a reset. It proves that no work was done only if it has the model server's own
# words for being overloaded.
_NO_CAPACITY = r"overloaded|high demand|over capacity|loading model"
# A filter or a parser that fails on what the model wrote is reported with those statuses too.
_AFTER_WORK = r"content[ _](filter|management|policy)|guardrail|moderation|output (was )?blocked|inspection_?failed"

_RATE_LIMIT = r"rate[ _-]?limit|(tokens|requests) per (sec|min|hour|day)|\b[TR]P[MD]\b|throttl"
# A model server that cannot take a file, a schema, a role or a setting may answer 500, before it has done any work.
_NO_SUCH_INPUT = (
    r"(image|file|pdf) input|mmproj|(load|decode|process) (the |input )?image|image: unknown format"
    r"|multi-?modal (is )?not supported|unsupported content.{0,8}type|schema conversion failed|failed to parse grammar"
    r"|system role (is )?not supported|not support (images|parameters)"
)
_BAD_KEY = r"api[ _-]?key[ _](not valid|invalid|expired)|(invalid|incorrect)[ _](x-)?api[ _-]?key|authentication_error"
# Most of these come as a 429, like a limit that soon passes.
_NO_CREDIT = (
    r"insufficient_quota|credit[ _]balance|insufficient (balance|credits)|billing_(error|hard_limit)"
    r"|(spend|usage)_limit_(exceeded|reached)|specified .{0,20}usage limits|exceeded_current_quota"
)
_NO_TOOLS = r"not support tools|tool (use|calling) is not supported|requires --jinja|enable-auto-tool-choice"
_INVALID = (
    r"invalid_(request|argument|prompt)|permission_error|content_filter|(content|bio)_policy|policy_violation"
    r"|data_residency|(invalid|unsupported|empty)_(base64_)?image|image_(file_)?(too_|parse_)"
)
_UNKNOWN_MODEL = (
    r"model_not_found|deploymentnotfound|model_decommissioned|(invalid|unknown|no such)[ _]model|not a valid model"
    r"|model not exist|\bmodel\b.{0,120}(does not exist|not found)"
)
_NEVER_FITS = r"request too large for|requires --jinja"
_STALE_REASONING = (
    r"signature.{0,20}thinking|thinking.{0,80}(cannot be modified|but found)|must start with a thinking block"
    r"|thought[ _]?signature|invalid_encrypted_content|without its required|bound to a different conversation"
)


class Fault(msgspec.Struct, frozen=True):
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

    @property
    def words(self) -> str:
        """As much of the message as is searched."""
        return self.message[:_MAX_READ]

    @property
    def pointer(self) -> str:
        """The parameter that the error points to, if any, and then its words."""
        return f"{self.fields.get('param') or ''} {self.words}"

    @property
    def numbers(self) -> list[int]:
        """The whole numbers that stand alone in the message, and not those in a path, a name or a date."""
        found = re.findall(r"(?<![\w.-])(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\w-]|\.\w|\]\.)", self.words)
        return [int(number.replace(",", "")) for number in found]

    def says(self, pattern: str) -> bool:
        """Return whether the error's labels or its message match the pattern."""
        return bool(re.search(pattern, self._labelled(), re.I))

    def _labelled(self) -> str:
        labels = [self.fields.get(name, "") for name in ("code", "type", "status")]
        if isinstance(details := self.fields.get("details"), dict):  # Anthropic's finer code.
            labels.append(details.get("error_code"))
        return " ".join([*(str(each)[:100] for each in labels), self.words])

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
        lacks_feature = self.status in (500, 501) and self.says(f"{_NO_TOOLS}|{_NO_SUCH_INPUT}")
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
        if self.code == 413 or overflows.is_stated(self._labelled()):
            return True
        return self.code != 403 and overflows.is_implied(self._labelled(), self.numbers)

    @property
    def is_bad_key(self) -> bool:
        return self.code == 401 or (self._may_be_client_error and self.says(_BAD_KEY))

    @property
    def lacks_tools(self) -> bool:
        """Whether the model or its server cannot call tools."""
        return self.says(_NO_TOOLS)

    @property
    def is_unknown_model(self) -> bool:
        if not self._may_be_client_error or self.lacks_tools:
            return False
        return self.says(_UNKNOWN_MODEL) or (self.code == 404 and self.says("model"))

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        if self.is_out_of_credit or self.says(_NEVER_FITS):
            return False
        if self.code is None:
            return not self.says(_INVALID)
        return self.code in (408, 409, 429) or self.code >= 500

    @property
    def _may_be_client_error(self) -> bool:
        return self.code is None or (400 <= self.code < 500 and self.code != 429)

    @property
    def blames_request(self) -> bool:
        """Whether something in the request is at fault, and not the key, the account or the server."""
        if self.says(_BAD_KEY) or self.is_out_of_credit:
            return False
        if self.code in (404, 405, 500, 501):  # OpenRouter finds no endpoint for an image.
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
