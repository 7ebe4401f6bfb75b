"""What an action did to one place, in enough detail to take it back."""

from typing import Any

from backstay.core.messages import Value


class Change(Value, frozen=True):
    """`kind` names what reverses it ("file", "row", "tool"), which alone reads `before`, `after` and `where`.

    They are JSON values. `target` names the place for people, and `where` tells apart places of the same name, such
    as paths under different roots. With a `doubt`, it is not certain that the action made the change, and it is
    reversed only when forced. Until then it is a conflict, unless it is `optional`: then the undo goes on without it.
    `sources` tells its kind where `after` may have come from.
    """

    kind: str
    target: str
    before: Any = None
    after: Any = None
    where: Any = None
    doubt: str = ""
    optional: bool = False
    sources: str = ""
