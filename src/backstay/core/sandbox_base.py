"""What undo and the engine need to know about a sandbox, without the cost of importing `backstay.sandbox`."""

from collections.abc import Sequence
from pathlib import Path


class SandboxBase:
    """The base of `Sandbox`. Test against it to recognise a sandbox, or a resource key that names one."""

    def host_folders(self) -> Sequence[Path] | None:
        """Return the paths of this machine that the sandbox uses, or None if any machine can use the sandbox.

        An empty sequence means that the sandbox is tied to this machine but mounts nothing, as a container may be.

        :meta private:
        """
        return None
