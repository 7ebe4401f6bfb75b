"""Undo for files. Only `history` and `settings` are loaded until a sandbox is written to.

`recorder` turns a call into changes. It uses `scanner` for whole trees, `attribution` to tell who made a change, and
`sources` to tell what may be an only copy. `reverser` takes changes back, with `merge` for later edits and
`descriptions` for people. Both reach files through `places`, keep what they read in `contents`, and hold `locks`.
`nodes` has the values that the journal stores.
"""

from backstay.undo.files.history import FileHistory
from backstay.undo.files.settings import Undo

__all__ = ["FileHistory", "Undo"]
