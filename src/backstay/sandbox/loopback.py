"""A network with only a loopback address, which a folder's bubblewrap commands share while one runs in the background.

Otherwise each has a network of its own, and could not reach a server that another has started. Commands of one folder
can already talk through its files, so sharing gives them nothing new. This needs Linux.
"""

import os
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from backstay.sandbox.base import Mount
from backstay.sandbox.errors import unavailable
from backstay.sandbox.process import find_program


@dataclass
class _Network:
    """The handles that keep a user namespace and its network namespace alive, with no process in them."""

    nsenter: str
    user: int
    net: int
    holders: int = 0


_networks: dict[str, _Network] = {}
_lock = threading.Lock()


@contextmanager
def shared(root: str, *, bwrap: Sequence[str], mounts: Sequence[Mount]) -> Iterator[None]:
    """Have a folder's commands share a network. `bwrap` is that program, with options that let it run a shell."""
    with _lock:
        network = _networks[root] = _networks.get(root) or _create(bwrap, mounts)
        network.holders += 1
    try:
        yield
    finally:
        _release(root)


@contextmanager
def joined(root: str) -> Iterator[list[str]]:
    """Yield the start of a command line that enters the folder's network, or nothing if it has none."""
    with _lock:
        if network := _networks.get(root):
            network.holders += 1
    if network is None:
        yield []
        return
    handles = f"/proc/{os.getpid()}/fd"  # They are named and not passed, so the command does not inherit them.
    try:
        yield [
            network.nsenter,
            f"--user={handles}/{network.user}",
            f"--net={handles}/{network.net}",
            "--preserve-credentials",
            "--",
        ]
    finally:
        _release(root)


def _release(root: str) -> None:
    with _lock:
        network = _networks[root]
        network.holders -= 1
        if not network.holders:
            del _networks[root]
            os.close(network.user)
            os.close(network.net)


def _create(bwrap: Sequence[str], mounts: Sequence[Mount]) -> _Network:
    if (nsenter := find_program("nsenter", mounts)) is None:
        raise unavailable("A background command in bubblewrap needs nsenter. Install the package util-linux.")
    argv = [*bwrap, "--unshare-user", "--unshare-net", "/bin/sh", "-c", "echo $$; read _"]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env={}) as holder:
        assert holder.stdout
        said = holder.stdout.readline().decode(errors="replace").strip()
        try:
            with open(f"/proc/{int(said)}/ns/user", "rb") as user, open(f"/proc/{int(said)}/ns/net", "rb") as net:
                return _Network(nsenter, user=os.dup(user.fileno()), net=os.dup(net.fileno()))
        except (ValueError, OSError) as error:
            raise unavailable(
                f"bubblewrap cannot make a network for commands to share ({error}). Start the server and use it in one "
                "command."
            ) from None
