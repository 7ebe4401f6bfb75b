"""SQL as a feature: it tells undo how to show and reverse changes to rows, without importing SQLAlchemy."""

from backstay.core.change import Change
from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.undo.extensions import ChangeKind, UndoExtensions
from backstay.undo.reverser import Reverser


def register(engine: Engine) -> None:
    # A row's database is reached through the tool that changed it, so reversing it takes the agent.
    rows = ChangeKind(reverser=_row_reverser, needs_agent=lambda change: True, diff=_row_diff)
    engine.extensions.get(UndoExtensions).kinds["row"] = rows


def _row_reverser() -> Reverser:
    from backstay.sql.reverser import RowReverser

    return RowReverser()


def _row_diff(change: Change) -> str:
    """Return the diff that was stored with the change, because its `before` and `after` include hidden columns."""
    return str(change.where["diff"])


FEATURE = Feature(register)
