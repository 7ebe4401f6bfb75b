"""A thread's messages, and what else passes from one of its runs to the next."""

import msgspec

from backstay.core.messages import Message, Text, UserMessage
from backstay.journal import entries as e
from backstay.loop import withheld_replies
from backstay.loop.state.run import RunState

NOT_COUNTED = ("", 0, 0)


class ConversationState(msgspec.Struct, kw_only=True):
    """The part of a thread's state that belongs to no one run."""

    # The messages from number `offset` on. A compaction drops the earlier ones, unless the fold is to be `whole`.
    messages: list[Message] = msgspec.field(default_factory=list)
    offset: int = 0
    whole: bool = False
    # The latest compaction, and an open request for another. Only the `PromptShaper` looks inside them.
    compacted: e.Compacted | None = None
    shaper_request: e.CompactionWanted | None = None
    # The checksum of the tools and the output schema that the model was last offered.
    offer: int = 0
    # The model that last reported a token count, the count, and the number of the first message that it did not cover.
    counted: tuple[str, int, int] = NOT_COUNTED

    # The notices that the model has yet to be sent.
    news: tuple[str, ...] = ()
    # The results of calls that the model has seen as pending, which it has yet to be sent, each with its call's id.
    late_results: tuple[tuple[str, UserMessage], ...] = ()
    # Whether a run that overtook others has failed or stopped before any model replied to its message.
    is_unanswered: bool = False
    # What ended runs left unread, oldest first. No hook has seen it yet, so it is not among the `messages`.
    unread: tuple[e.UnreadMessage, ...] = ()
    # The agent whose output hooks may have withheld some of the messages. It is empty for none, and None for any.
    screened_by: str | None = ""
    # Who keeps the thread after a handoff.
    handover: e.Handover | None = None

    calls_made: int = 0
    # The interrupted calls that may or may not have happened.
    uncertain: tuple[e.Interruption, ...] = ()
    # What calls have reported for later prompts: the targets of their latest changes, and their notes by name.
    changed: tuple[str, ...] = ()
    notes: dict[str, str] = msgspec.field(default_factory=dict)

    @property
    def length(self) -> int:
        """The number of messages in the whole conversation."""
        return self.offset + len(self.messages)

    def unsent(self, run: RunState | None = None) -> list[Message]:
        """Return what the runtime has to tell the model. It joins the messages before the next one or request."""
        messages: list[Message] = []
        for _, result in self.late_results:
            messages.append(withheld_replies.for_agent(result, self.screened_by or ""))
        for text in self.news:
            if text:
                messages.append(UserMessage((Text(text),)))
        if run and run.reminder:
            messages.append(run.withhold(UserMessage((Text(run.reminder),))))
        return messages

    def send_unsent(self, run: RunState | None = None) -> None:
        """Move what the runtime has to tell the model into the messages."""
        self.messages += self.unsent(run)
        self.news = self.late_results = ()

    def conversation(self) -> list[Message]:
        """Return the messages, followed by those that ended runs left unread."""
        withheld = (Text(withheld_replies.WITHHELD),)
        return [*self.messages, *(UserMessage(withheld if each.screened else each.parts) for each in self.unread)]

    def unread_before(self, run: RunState) -> list[e.UnreadMessage]:
        """Return the messages of earlier runs that this run must read before it goes on."""
        if run.read_numbers:
            return [*self.unread] if self.is_unanswered else []
        return [each for each in self.unread if each.first < run.first]


def with_late_outcome(calls: tuple[e.Interruption, ...], run: str, late: e.LateOutcome) -> tuple[e.Interruption, ...]:
    """Return the interrupted calls, with the real outcome noted on the one that it is about."""
    return tuple(
        msgspec.structs.replace(each, late=late.outcome) if (each.run, each.call) == (run, late.call) else each
        for each in calls
    )
