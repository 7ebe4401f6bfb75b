"""A trial's sandbox: the agent's own, moved onto a copy of the files and cut off from everything else."""

import copy
from pathlib import Path

from backstay.sandbox import Bubblewrap, Mount, Sandbox, bubblewrap, local, probe_bubblewrap, view
from backstay.sandbox.folder import Folder
from backstay.sandbox.limited import View
from backstay.sandbox.paths import within

# No snapshot holds these, and a project's commands need them.
_LENT = (".venv", "venv", "node_modules")


def moved(sandbox: Sandbox, folder: Path) -> Sandbox:
    """The old root's path leads to the copy too, since instructions and earlier messages may name it."""
    if isinstance(sandbox, View):
        limited = copy.copy(sandbox)
        limited._backend = moved(sandbox._backend, folder)
        limited.root, limited.mounts = limited._backend.root, limited._backend.mounts
        return limited
    old = sandbox.root
    new = (
        copy.copy(sandbox) if isinstance(sandbox, Bubblewrap) else (bubblewrap if probe_bubblewrap() else local)(folder)
    )
    assert isinstance(new, Folder)
    new.root, new._given = str(folder), old
    if not isinstance(new, Bubblewrap):
        return view(new, write=".")
    seen = [each for each in new.mounts if each.path != str(folder)]
    lent = [Path(old, name) for name in _LENT if isinstance(sandbox, Folder)]
    inner = [path for path in lent if path.is_dir() and not path.is_symlink()]
    inner += [each.host for each in seen if not each.writable and each.path != old and within(str(each.host), old)]
    mounts = [Mount(each.host, each.path, False) for each in seen if not within(each.path, old)]
    for root in (str(folder), old) if old != "/" else (str(folder),):
        mounts += [Mount(folder, root), *(Mount(path, str(root / path.relative_to(old)), False) for path in inner)]
    new.mounts, new._network = list({each.path: each for each in mounts}.values()), False
    return new
