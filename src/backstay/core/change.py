"""Describes what an action did to one target, in enough detail to undo it."""

from typing import Any

from backstay.core.messages import Value


class Change(Value, frozen=True):
    """One change that an action made.

    `kind` ("file", "row", "tool") names the reverser, which alone reads the JSON values `before`, `after` and `where`.
    `target` is the name that people see, and `where` tells apart targets of the same name, such as paths under
    different roots. `sources` tells the reverser where `after` may have come from.

    `doubt` says why it is uncertain that the action made the change. Such a change is reversed only when forced.
    Otherwise it is a conflict, unless it is `optional`, in which case the undo goes on without it.
    """

    kind: str
    target: str
    before: Any = None
    after: Any = None
    where: Any = None
    doubt: str = ""
    optional: bool = False
    sources: str = ""
