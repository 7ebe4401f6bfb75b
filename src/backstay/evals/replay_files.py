"""A trial's sandbox: the agent's own, moved onto a copy of the files and cut off from everything else."""

import copy
from pathlib import Path

from backstay.sandbox import Bubblewrap, Mount, Sandbox, bubblewrap, probe_bubblewrap, view
from backstay.sandbox.bwrap import ordered_mounts
from backstay.sandbox.folder import Folder
from backstay.sandbox.host import Local
from backstay.sandbox.paths import within
from backstay.sandbox.restricted import RestrictedSandbox

# No snapshot holds these, and a project's commands need them.
_LENT = (".venv", "venv", "node_modules")


def moved(sandbox: Sandbox, folder: Path) -> Sandbox:
    """The old root's path leads to the copy, since instructions, earlier messages and toolchains name it."""
    if isinstance(sandbox, RestrictedSandbox):
        limited = copy.copy(sandbox)
        limited._backend = moved(sandbox._backend, folder)
        limited.root, limited.mounts = limited._backend.root, limited._backend.mounts
        return limited
    if probe_bubblewrap():
        return _Moved(sandbox, folder)
    bare = Local(folder, None, write_git=False)
    bare._given = sandbox.root
    return view(bare, write=".")


class _Moved(Bubblewrap):
    def __init__(self, sandbox: Sandbox, folder: Path) -> None:
        old, own = sandbox.root, sandbox if isinstance(sandbox, Bubblewrap) else bubblewrap(folder)
        vars(self).update(vars(own), root=str(folder), _given=old, _network=False)
        others = [each for each in own.mounts if not (each.writable and within(str(each.host), own.root))]
        lent = [Path(old, name) for name in _LENT if isinstance(sandbox, Folder)]
        others += [Mount(path, str(path)) for path in lent if path.is_dir() and not path.is_symlink()]
        mounts = [*(Mount(each.host, each.path, False) for each in others), Mount(folder, self.root)]
        alias = Mount(folder, old)
        self._home = old if old != "/" and alias in ordered_mounts([*mounts, alias]) else self.root
        self.mounts = [*mounts, Mount(folder, self._home)]

    def _arguments(self, held: list[int]) -> list[str]:
        return [*super()._arguments(held)[:-1], self._home]  # the last is the folder that commands start in
