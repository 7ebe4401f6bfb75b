"""Moves a sandbox onto a copy of its files and cuts it off from everything else, as a trial needs."""

import copy
from pathlib import Path

from backstay.core.paths import within
from backstay.sandbox.base import Mount, Sandbox
from backstay.sandbox.bwrap import Bubblewrap, bubblewrap, ordered_mounts, probe_bubblewrap
from backstay.sandbox.folder import Folder
from backstay.sandbox.host import Local
from backstay.sandbox.restricted import RestrictedSandbox, view

# No snapshot holds these folders, and a project's commands need them, so the originals are mounted read-only.
_DEPENDENCY_FOLDERS = (".venv", "venv", "node_modules")


def relocated(sandbox: Sandbox, folder: Path) -> Sandbox:
    """Return a sandbox like the given one that can change only `folder`, and has no network.

    The old root's path leads to the copy, since instructions, earlier messages and toolchains name it. Where
    bubblewrap does not work, the result runs no commands.
    """
    if isinstance(sandbox, RestrictedSandbox):
        restricted = copy.copy(sandbox)
        restricted._backend = relocated(sandbox._backend, folder)
        restricted.root = restricted._backend.root
        restricted.mounts = restricted._backend.mounts
        return restricted
    if probe_bubblewrap():
        return _RelocatedBubblewrap(sandbox, folder)
    unisolated = Local(folder, env=None, write_git=False)
    unisolated._root_alias = sandbox.root
    return view(unisolated, write=".")


class _RelocatedBubblewrap(Bubblewrap):
    def __init__(self, sandbox: Sandbox, folder: Path) -> None:
        old_root = sandbox.root
        template = sandbox if isinstance(sandbox, Bubblewrap) else bubblewrap(folder)
        vars(self).update(vars(template))
        self.root = str(folder)
        self._root_alias = old_root
        self._network = False

        kept = [mount for mount in template.mounts if not (mount.writable and within(str(mount.host), template.root))]
        if isinstance(sandbox, Folder):
            dependencies = [Path(old_root, name) for name in _DEPENDENCY_FOLDERS]
            kept += [Mount(path, str(path)) for path in dependencies if path.is_dir() and not path.is_symlink()]
        mounts = [Mount(mount.host, mount.path, writable=False) for mount in kept]
        mounts.append(Mount(folder, self.root))

        alias = Mount(folder, old_root)
        can_mount_alias = old_root != "/" and alias in ordered_mounts([*mounts, alias])
        self._start_folder = old_root if can_mount_alias else self.root
        self.mounts = [*mounts, Mount(folder, self._start_folder)]
