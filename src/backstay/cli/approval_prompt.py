"""Puts an approval before a person: in a listing, or as a question in the terminal."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator

from backstay import Approval, Runtime
from backstay.cli.console import note, safe, when
from backstay.cli.options import Common, Decider, parsed
from backstay.core.errors import ApprovalClosed, InvalidInput, NotAllowed
from backstay.guard.commands import END, is_simple

_HEADINGS = {
    "call": "{agent} wants to call {tool}",
    "repeat": "{agent} wants to call {tool} again, though such a call was interrupted and may have happened",
    "interrupted": "A call of {tool} by {agent} was interrupted. Did it happen?",
    "question": "{agent} has a question",
}
_STYLES = {"  │ +": "green", "  │ -": "red", "  │ @": "cyan", "  ! I": "bold yellow"}


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def described(approval: Approval) -> Iterator[str]:
    """Every argument in full, not redacted. Each line of text is marked, so none can pass for another argument."""
    caller = f" (for {approval.caller.id})" if approval.caller.id else ""
    yield safe(_HEADINGS[approval.kind].format(agent=approval.agent + caller, tool=approval.tool))
    for name, value in approval.arguments.items():
        label = visible(json.dumps(name, ensure_ascii=False)[1:-1])
        if isinstance(value, str) and "\n" in value:
            yield f"  {label}:"
            yield from (f"    │ {visible(line)}" for line in value.split("\n"))
        else:
            bare = isinstance(value, str) and value and value == value.strip()
            yield f"  {label}: {visible(value if bare else json.dumps(value, ensure_ascii=False))}"
    if approval.preview:
        yield from (f"  │ {visible(line)}" for line in approval.preview.split("\n"))
    for message in approval.queued_messages:
        yield "  ! In the queue behind this call, and not read by the model yet:"
        yield from (f"    │ {visible(line)}" for line in message.split("\n"))
    if approval.deadline:
        yield f"  It is denied unless decided by {when(approval.deadline)}."


def present(lines: Iterable[str], heading: str) -> None:
    """What is `described`, with its first line in the style `heading`, and its diff in colour."""
    for number, line in enumerate(lines):
        note(line, _STYLES.get(line[:5], "") if number else heading, exact=True)


def ask(rt: Runtime, approval: Approval) -> bool:
    """False if the person leaves it for later, or may not decide it."""
    present(described(approval), "bold yellow")
    while True:
        try:
            return _decide(rt, approval)
        except InvalidInput as error:
            note(str(error), "red")
        except (ApprovalClosed, NotAllowed) as error:
            note(str(error), "yellow")
            return isinstance(error, ApprovalClosed)
        except EOFError:
            note("")
            return False


def confirm(question: str) -> bool:
    return choose(f"{question} [y]es, [n]o", "yes", "no") == "yes"


def go_ahead(common: Common, question: str) -> bool:
    """For a command that has `--yes`, and was not given it."""
    if common.json or not can_ask():
        raise InvalidInput("Nothing was changed: there is no terminal to ask in. To go ahead, add --yes.")
    return confirm(question)


def choose(question: str, *words: str) -> str:
    """Ctrl-D picks the last word."""
    try:
        return _choice(question, *words)
    except EOFError:
        note("")
        return words[-1]


def _decide(rt: Runtime, approval: Approval) -> bool:
    by = Decider().caller()
    if approval.kind == "question":
        while not (answer := typed("Your answer")):
            pass
        rt.answer(approval.id, answer, by=by)
        return True
    if approval.kind == "interrupted":
        if (choice := _choice("Did it happen? [y]es, [n]o, [l]ater", "yes", "no", "later")) != "later":
            rt.answer(approval.id, choice == "yes", by=by)
        return choice != "later"
    # Allowing a shell as a whole would allow anything, so a command is granted only by its own words.
    command = approval.arguments.get("command")
    lasting = approval.kind == "call" and (command is None or is_simple(command))
    always = f"[a]lways this {'tool' if command is None else 'command'}, " * lasting
    choices = ["yes", "no", "edit", "later", *["always"] * lasting]
    match choice := _choice(f"Allow? [y]es, [n]o, {always}[e]dit, [l]ater", *choices):
        case "yes" | "always":
            grant: bool | str = choice == "always"
            if grant and command:
                grant = command.strip() + END
            rt.approve(approval.id, by=by, grant=grant)
        case "no":
            rt.deny(approval.id, by=by, reason=typed("Why not? The model reads this (optional)"))
        case "edit":
            changes = parsed("That", typed("The arguments to change, as JSON"))
            if not isinstance(changes, dict):
                raise InvalidInput('Give a JSON object, as in {"key": "value"}.')
            rt.approve(approval.id, by=by, args={**approval.arguments, **changes})
    return choice != "later"


def _choice(question: str, *words: str) -> str:
    while True:
        said = typed(question).lower()
        for word in words:
            if said in (word, word[0]):
                return word


def typed(question: str) -> str:
    with contextlib.suppress(ImportError):  # what was typed before the question is no answer to it
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(f"{question}: ", end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode(sys.stdin.encoding, "replace").strip()


def visible(text: str) -> str:
    """Stricter than `printable`: a character of no width could hide what is being approved."""
    return "".join(each if each.isprintable() or each == "\t" else ascii(each)[1:-1] for each in text)
