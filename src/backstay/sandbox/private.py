"""A resource provider that gives each thread a folder of its own."""

import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from backstay.core.caller import RunInfo
from backstay.core.errors import DefinitionError
from backstay.sandbox.base import Sandbox
from backstay.sandbox.bwrap import bubblewrap
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.options import StrPath, path_of


class ThreadFolders:
    """Gives each thread a sandbox on its own folder, which is deleted with the thread.

    Pass it as `resources={Sandbox: ThreadFolders(parent)}`.

    Args:
        parent: Where the folders are made. Use one for each store.
        backend: Makes the sandbox from a thread's folder.
    """

    def __init__(self, parent: StrPath, backend: Callable[[Path], Sandbox] = bubblewrap) -> None:
        if not callable(backend):
            raise DefinitionError(f"backend must be a function of a folder, such as `local`, not {backend!r:.80}.")
        self._parent = Path(path_of("parent", parent)).expanduser().absolute()
        self._backend = backend

    def __call__(self, run: RunInfo) -> Sandbox:
        folder = self.folder(run.root_thread)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return self._backend(folder)

    def folder(self, thread: str) -> Path:
        """Return the folder that holds a thread's files. It may not exist yet."""
        return self._parent / safe_name(thread)

    def delete_thread(self, thread: str) -> None:
        """Delete a thread's folder. The runtime calls this when the thread is deleted."""
        folder = self.folder(thread)
        if not os.path.lexists(folder):
            return
        if sys.platform == "win32":
            from backstay.sandbox.windows import files

            try:
                files.remove_tree(str(folder))
            except OSError as error:
                raise _not_deleted(folder, str(error)) from None
            return
        # These two cope with folders of any depth and mode, as shutil does not, and follow no links.
        if not folder.is_symlink():
            subprocess.run(["/bin/chmod", "-R", "u+rwX", folder], capture_output=True)
        removed = subprocess.run(["/bin/rm", "-rf", folder], capture_output=True, text=True, errors="replace")
        if removed.returncode:
            raise _not_deleted(folder, removed.stderr)


def _not_deleted(folder: Path, why: str) -> SandboxError:
    return SandboxError("io_error", f"{folder} could not be deleted ({why:.500}). Delete it by hand.")


def safe_name(text: str) -> str:
    """Return a name for a folder or a container that differs for each text, even where case is ignored."""
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
    return "-".join([*re.findall("[A-Za-z0-9]+", text[:40]), digest])
