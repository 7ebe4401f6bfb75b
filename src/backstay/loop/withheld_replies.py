"""What an agent's output hooks keep from a run's caller. Pure.

The hooks see only an answer. So of all that the model writes in such a run, the caller is shown the answer that they
passed and the calls that were made, and nothing else: no draft, no reasoning, and no text that could quote either.
The model goes on reading its own words, so each message carries a mark that says what the caller sees in its place.
"""

from typing import TypeVar

from msgspec.structs import replace

from backstay.core.messages import AssistantMessage, Call, Message, Part, Screened, Text
from backstay.core.output import SUBMIT

M = TypeVar("M", bound=Message)
WITHHELD = "[Withheld: the agent's hooks have not passed this.]"
_HANDED_TO = ">"

# The built-in tools that read earlier replies back.
_RECALL_TOOLS = ("recall", "recall_history")
# The reasons for a failure whose message may quote a reply, each with the message that stands in for it.
_FAILURES = {
    "refusal": "The model refused.",
    "malformed_call": "The model's tool call could not be read.",
    "invalid_output": "The model gave no answer that fits the output type and passes the hooks.",
}


def marked(message: M, agent: str, shown: str = "") -> M:
    """Return the message, marked so that the caller sees only `shown` of it."""
    return replace(message, screened=Screened(agent, shown))


def mark_after_handoff(entry_agent: str, agent: str) -> str:
    """Return the mark for the replies of an agent that was handed a run, and has output hooks of its own."""
    return entry_agent + _HANDED_TO + agent


def may_quote_replies(tool: str, outcome: str, *, is_subagent: bool) -> bool:
    """Return whether a call's result may hold words of a model that no output hook has passed."""
    return is_subagent or tool in _RECALL_TOOLS or (tool == SUBMIT and outcome != "ok")


def failure_message(reason: str | None, message: str) -> str:
    """Return the message for a run's failure, without anything that it quotes of a reply."""
    if reason not in _FAILURES:
        return message
    return f"{_FAILURES[reason]} The agent has an output hook, so the details are only in the host's exact export."


def for_caller(message: Message) -> Message:
    """Return a message as the run's caller may see it. A reply of which nothing is shown has no parts."""
    if message.screened is None:
        return message
    if not isinstance(message, AssistantMessage):
        return replace(message, parts=(Text(WITHHELD),), screened=None)
    shown = message.screened.shown
    parts: list[Part] = []
    if shown and not any(call.name == SUBMIT for call in message.calls):
        parts.append(Text(shown))
    for call in message.calls:
        arguments = (shown or "{}") if call.name == SUBMIT else call.arguments
        parts.append(Call(call.name, arguments, call.id, call.provider_id))
    return AssistantMessage(tuple(parts))


def for_agent(message: Message, mark: str) -> Message:
    """Return a message as the model may read it in a run with this mark, which stands for its output hooks.

    What another agent's hooks withheld is left out, or the caller could have it repeated by an agent without them.
    """
    # The entry agent's hooks apply after a handoff too, so what they withheld need not be hidden.
    if message.screened is None or message.screened.agent in (mark, mark.partition(_HANDED_TO)[0]):
        return message
    shown = for_caller(message)
    if shown.parts:
        return replace(shown, screened=message.screened)
    return AssistantMessage((Text(WITHHELD),), screened=message.screened)
