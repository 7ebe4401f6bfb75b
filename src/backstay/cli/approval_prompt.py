"""Shows an approval request to the user, and asks questions in the terminal."""

import json
import sys
from collections.abc import Iterable, Iterator

from backstay import Approval, ApprovalClosed, Grant, InvalidInput, NotAllowed, Runtime
from backstay.cli import form_prompt
from backstay.cli.console import format_time, note, sanitize
from backstay.cli.options import Common, Decider, parse_json

_HEADINGS = {
    "call": "{agent} wants to call {tool}",
    "repeat": "{agent} wants to call {tool} again, though such a call is pending or may have happened",
    "interrupted": "A call of {tool} by {agent} was interrupted. Did it happen?",
    "question": "{agent} has a question",
}
_STYLES = {"  │ +": "green", "  │ -": "red", "  │ @": "cyan", "  ! I": "bold yellow"}


def can_ask() -> bool:
    """Return whether there is a terminal to ask the user in."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def described(approval: Approval) -> Iterator[str]:
    """Yield the lines that describe an approval request, with every argument in full and not redacted.

    Each line of a longer text is marked, so that none can pass for another argument.
    """
    caller = f" (for {approval.caller.id})" if approval.caller.id else ""
    yield sanitize(_HEADINGS[approval.kind].format(agent=approval.agent + caller, tool=approval.tool))
    shown = dict(approval.arguments)
    if approval.kind == "question" and "schema" in shown:
        shown["fields"] = "\n".join(form_prompt.described(shown.pop("schema"))) or "none"
    for name, value in shown.items():
        label = escape_invisible(json.dumps(name, ensure_ascii=False)[1:-1])
        if isinstance(value, str) and "\n" in value:
            yield f"  {label}:"
            yield from (f"    │ {escape_invisible(line)}" for line in value.split("\n"))
        else:
            is_unquoted = isinstance(value, str) and value and value == value.strip()
            yield f"  {label}: {escape_invisible(value if is_unquoted else json.dumps(value, ensure_ascii=False))}"
    if approval.preview:
        yield from (f"  │ {escape_invisible(line)}" for line in approval.preview.split("\n"))
    for message in approval.queued_messages:
        yield "  ! In the queue behind this call, and not read by the model yet:"
        yield from (f"    │ {escape_invisible(line)}" for line in message.split("\n"))
    if approval.deadline:
        yield f"  It is denied unless decided by {format_time(approval.deadline)}."


def present(lines: Iterable[str], heading_style: str) -> None:
    """Print the lines of a description, with the first in `heading_style` and any diff in colour."""
    for number, line in enumerate(lines):
        note(line, _STYLES.get(line[:5], "") if number else heading_style, exact=True)


def ask(rt: Runtime, approval: Approval) -> bool:
    """Ask the user to decide an approval. Return False if they leave it for later or may not decide it."""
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
    """Ask a question, and return whether the answer is yes."""
    return choose(f"{question} [y]es, [n]o", "yes", "no") == "yes"


def confirm_or_require_yes(common: Common, question: str) -> bool:
    """Ask for a command that has `--yes` and was not given it. With no terminal, raise an error that says to add it."""
    if common.json or not can_ask():
        raise InvalidInput("Nothing was changed: there is no terminal to ask in. To go ahead, add --yes.")
    return confirm(question)


def choose(question: str, *words: str) -> str:
    """Ask until the user types one of the words or its first letter, and return that word. Ctrl-D picks the last."""
    try:
        return _read_choice(question, *words)
    except EOFError:
        note("")
        return words[-1]


def _decide(rt: Runtime, approval: Approval) -> bool:
    """Ask for a decision and record it. Return False if the user leaves it for later."""
    by = Decider().caller()
    if approval.kind == "question" and "schema" in approval.arguments:
        choice = _read_choice("Go ahead? [y]es, [n]o, [l]ater", "yes", "no", "later")
        if choice == "yes":
            fields = form_prompt.ask(approval.arguments["schema"], lambda label: read_line(escape_invisible(label)))
            rt.answer(approval.id, fields, by=by)
        elif choice == "no":
            rt.deny(approval.id, by=by)
        return choice != "later"
    if approval.kind == "question":
        while not (answer := read_line("Your answer")):
            pass
        rt.answer(approval.id, answer, by=by)
        return True
    if approval.kind == "interrupted":
        if (choice := _read_choice("Did it happen? [y]es, [n]o, [l]ater", "yes", "no", "later")) != "later":
            rt.answer(approval.id, choice == "yes", by=by)
        return choice != "later"
    grant = _grant_for(approval)
    if grant:
        question = f"Allow? [y]es, [n]o, [a]lways this {'tool' if grant is True else 'command'}, [e]dit, [l]ater"
        choice = _read_choice(question, "yes", "no", "always", "edit", "later")
    else:
        choice = _read_choice("Allow? [y]es, [n]o, [e]dit, [l]ater", "yes", "no", "edit", "later")
    match choice:
        case "yes":
            rt.approve(approval.id, by=by)
        case "always":
            rt.approve(approval.id, by=by, grant=grant)
        case "no":
            rt.deny(approval.id, by=by, reason=read_line("Why not? The model reads this (optional)"))
        case "edit":
            changes = parse_json("That", read_line("The arguments to change, as JSON"))
            if not isinstance(changes, dict):
                raise InvalidInput('Give a JSON object, as in {"key": "value"}.')
            rt.approve(approval.id, by=by, args={**approval.arguments, **changes})
    return choice != "later"


def _grant_for(approval: Approval) -> bool | str:
    """Return the grant that "always" would give, or False if none is offered."""
    if approval.kind != "call":
        return False
    command = approval.arguments.get("command")
    if command is None:
        return True
    # Allowing a shell as a whole would allow anything, so a command is granted only by its own words.
    return Grant.for_command(command) or False


def _read_choice(question: str, *words: str) -> str:
    while True:
        said = read_line(question).lower()
        for word in words:
            if said in (word, word[0]):
                return word


def read_line(question: str) -> str:
    """Ask a question, and return the line that is typed. Raise `EOFError` at Ctrl-D."""
    # What was typed before the question is no answer to it.
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(f"{question}: ", end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode(sys.stdin.encoding, "replace").strip()


def escape_invisible(text: str) -> str:
    """Escape every character that cannot be seen.

    This is stricter than `printable`, because a character of no width could hide what is being approved.
    """
    return "".join(each if each.isprintable() or each == "\t" else ascii(each)[1:-1] for each in text)
