"""The two container engines, podman and Docker. What they share is in `container.py`."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence

from backstay.sandbox.base import Mount
from backstay.sandbox.container import Container, specification
from backstay.sandbox.errors import unavailable
from backstay.sandbox.options import StrPath

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY")


class Podman(Container):
    """A podman container. Make one with `podman`."""

    _engine = "podman"
    _how_to_install = "Install it with `apt install podman` or `brew install podman`."
    _what_limits_need = "Rootless podman needs cgroup v2, with that controller delegated to the user."
    _without_proxies = ("--http-proxy=false",)


class Docker(Container):
    """A Docker container. Make one with `docker`."""

    _engine = "docker"
    _plain_name = r"[A-Za-z0-9][\w.-]{1,99}"  # It refuses a name of one letter.
    _how_to_install = "Install Docker Desktop, or on Linux Docker Engine."
    _what_limits_need = "See the warnings of `docker info`."
    _without_proxies = tuple(f"--env={name}=" for name in (*_PROXIES, *map(str.lower, _PROXIES)))

    def _local_options(self) -> Sequence[str]:
        if not self.mounts:
            return ()
        address = self._run_or_raise("context", "inspect", "--format={{.Endpoints.docker.Host}}").strip()
        if not address.startswith((b"unix://", b"npipe://")):
            raise unavailable(
                "Docker is reached over the network, so it may mount another machine's folders, where undo cannot see "
                "them. Use an engine on a local socket, or give no mounts."
            )
        if sys.platform == "linux" and self._wanted.user is None and any(mount.writable for mount in self.mounts):
            engine = json.loads(self._run_or_raise("info", "--format={{json .}}"))
            is_rootless = "name=rootless" in (engine.get("SecurityOptions") or ())
            if not (is_rootless or engine.get("OperatingSystem") == "Docker Desktop"):
                # Otherwise what it writes would be the real root's, which neither the user nor undo can change.
                return f"--user={os.getuid()}:{os.getgid()}", "--env=HOME=/tmp"
        return ()


def podman(
    *,
    name: str,
    image: str,
    mounts: Mapping[StrPath, str] | Iterable[str | Mount] | None = None,
    workdir: StrPath | None = None,
    network: str = "none",
    user: str | int | None = None,
    memory: int | str | None = None,
    cpus: float | None = None,
    run_args: Sequence[str] | None = None,
) -> Podman:
    """Return a sandbox in a podman container that is created on first use and then kept.

    The container is started again if it has stopped, and created again if it is gone.

    Args:
        name: Any text. Derive it from the run or the thread, and a resumed run finds its own container.
        image: It needs `sh`, with GNU coreutils or BusyBox.
        mounts: `{host: "/path"}` or `["host:/path"]`. Add `:ro` for read-only.
        workdir: The sandbox's root. By default the first mount's path, or /workspace.
        run_args: More options for `podman create`.
    """
    return Podman(specification(name, image, mounts, workdir, network, user, memory, cpus, run_args))


def docker(
    *,
    name: str,
    image: str,
    mounts: Mapping[StrPath, str] | Iterable[str | Mount] | None = None,
    workdir: StrPath | None = None,
    network: str = "none",
    user: str | int | None = None,
    memory: int | str | None = None,
    cpus: float | None = None,
    run_args: Sequence[str] | None = None,
) -> Docker:
    """Return a sandbox in a Docker container that is created on first use and then kept.

    The arguments are those of `podman`. The engine is the one that the `docker` command uses.

    Args:
        user: By default the image's. If the engine runs as root on Linux and a mount is writable, it is your own user.
        run_args: More options for `docker create`.
    """
    return Docker(specification(name, image, mounts, workdir, network, user, memory, cpus, run_args))
