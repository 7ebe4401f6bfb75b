"""Undo for files. Only `history` and `settings` are loaded until a sandbox is written to.

`recording` turns a call into changes, with `scanning` for whole trees, `attribution` for whose they are and `sources`
for what may be an only copy. `reversing` takes changes back, with `merging` for later edits and `describing` for
people. Both reach files through `places`, keep what they read in `contents`, and hold `locks`.
`nodes` is what the journal stores.
"""

from backstay.undo.files.history import FileHistory
from backstay.undo.files.settings import Undo

__all__ = ["FileHistory", "Undo"]
