"""SQL as a feature: it takes back changes to rows."""

from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.undo.extensions import UndoExtensions
from backstay.undo.reverser import Reverser


def register(engine: Engine) -> None:
    engine.extensions.get(UndoExtensions).reversers["row"] = _row_reverser


def _row_reverser() -> Reverser:
    from backstay.sql.reverser import RowReverser

    return RowReverser()


FEATURE = Feature(register)
