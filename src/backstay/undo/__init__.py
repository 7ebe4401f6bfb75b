"""Actions, and undoing them. This package builds on `engine`, and knows no feature above it by name.

An action records `Change`s. To undo it, the `Reverser` for their kind plans the changes that lead back, which are
committed to the journal and then applied. A redo does the same to those reversing changes.

`requests` is the entry point: it reads a request's `scope`, checks its `permission`, has the `planner` check every
change, and commits a job that the `executor` carries out. `actions`, `diffs` and `forks` answer the related queries,
all from the `action_log`. Other features add their kinds of change through `extensions`.
"""
