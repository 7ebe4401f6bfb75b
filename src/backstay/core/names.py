"""The rules for names and ids."""

import difflib
import re
import secrets
from collections.abc import Iterable

from backstay.core.errors import DefinitionError, InvalidInput

MAX_ID = 200
# No name that a user chooses holds the separator, so `tenant~id` and `parent~~call` cannot collide with another id.
SEPARATOR = "~"
CHILD = SEPARATOR * 2
# In the ledger, joins a run that was made inside a tool to its enclosing run. No call's id starts with a plus.
INNER = CHILD + "+"
_PORTABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def check_name(kind: str, name: object) -> None:
    """Raise DefinitionError unless every provider would accept this as the name of an agent or a tool."""
    if not (isinstance(name, str) and _PORTABLE.fullmatch(name)):
        raise DefinitionError(
            f"{name!r} cannot name {kind}. Use at most 64 of A-Z, a-z, 0-9, _ and -, starting with a letter or _."
        )


def check_label(kind: str, label: object, forbidden: str = "") -> str:
    """Return the label if it is short, printable and free of `forbidden`. Otherwise raise InvalidInput."""
    if not isinstance(label, str) or not 0 < len(label) <= MAX_ID or not label.isprintable():
        raise InvalidInput(f"{kind} must be a string of 1 to {MAX_ID} printable characters, not {label!r:.80}.")
    if forbidden and forbidden in label:
        raise InvalidInput(f"{kind} {label!r} holds {forbidden!r}, which is reserved. Use another character.")
    return label


def scoped(kind: str, chosen: str, tenant: str | None) -> str:
    """Return the stored id for an id that a caller chose. An id that already has its tenant's prefix is unchanged."""
    prefix = tenant + SEPARATOR if tenant else ""
    own = chosen.removeprefix(prefix) if isinstance(chosen, str) else chosen
    return prefix + check_label(kind, own, SEPARATOR)


def new_id(kind: str) -> str:
    """Return a random id that starts with `kind`."""
    return f"{kind}_{secrets.token_hex(8)}"


def is_internal(id: str) -> bool:
    """Return whether Backstay made this run or thread for its own use. No user's id starts with the separator."""
    return id.startswith(SEPARATOR)


def ancestors(run: str) -> list[str]:
    """Return the ids of the runs above a subagent's run, nearest first."""
    parent, separator, _ = run.rpartition(CHILD)
    return [parent, *ancestors(parent)] if separator else []


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or an empty string if none is close."""
    close = difflib.get_close_matches(name[:MAX_ID], list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
