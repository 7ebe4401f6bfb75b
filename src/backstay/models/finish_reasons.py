"""The meanings of the finish reasons that servers send. Gateways pass on those of the provider behind them."""

from typing import Literal, TypeAlias

from backstay.core.endpoint import StopReason

# "calls" is a whole turn that is said to hold a call, and "failure" one that the server itself broke off.
Finish: TypeAlias = StopReason | Literal["calls", "failure"]

_WORDS: dict[Finish, str] = {
    "end": "stop stop_sequence end end_turn eos eos_token complete completed",
    "calls": "tool_calls tool_call tool_use function_call",
    "pause": "pause_turn",
    "length": "length max_tokens max_output_tokens max_completion_tokens max_length model_length token_limit "
    "model_context_window_exceeded",
    "refusal": "content_filter content_filtered refusal sensitive safety recitation blocklist prohibited_content spii "
    "guardrail_intervened error_toxic",
    "malformed": "malformed_function_call malformed_response malformed_tool_use malformed_model_output "
    "unexpected_tool_call too_many_tool_calls schema_enforcement_failed",
    "failure": "error abort cancelled timeout network_error insufficient_system_resource other",
}
_MEANINGS = {word: finish for finish, words in _WORDS.items() for word in words.split()}


def meaning(reason: str) -> Finish | None:
    """Return what a finish reason means, or None if it is not known."""
    word, _, cause = (part.strip() for part in reason.lower().partition(":"))  # Google adds a filter's name.
    if _MEANINGS.get(cause) == "malformed":
        return "malformed"
    return _MEANINGS.get(word)
