"""A backend that isolates each command in Linux namespaces, which bubblewrap sets up."""

import copy
import functools
import glob
import os
import re
import stat
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from backstay.core.budget import check_amount
from backstay.core.errors import DefinitionError
from backstay.core.paths import within
from backstay.sandbox import activity, loopback, process
from backstay.sandbox.base import Limit, Mount
from backstay.sandbox.errors import unavailable
from backstay.sandbox.host import PROCESSES, Local
from backstay.sandbox.options import Environment, Paths, StrPath, flag, paths_of, size_in_bytes, variables
from backstay.sandbox.output import SHELL, OutputBuffer
from backstay.sandbox.protected import SETTINGS, hidden_under, own_folders, settings_kept
from backstay.sandbox.write_trace import launcher

# The caller starts a new session, which keeps the terminal out of reach and lets one signal reach the sandbox's init.
_ISOLATION = (
    "--unshare-all",
    "--die-with-parent",
    "--as-pid-1",
    "--cap-drop",
    "ALL",
    "--proc",
    "/proc",
    "--dev",
    "/dev",
)
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# What programs need from /etc. The rest stays out, as it may hold secrets.
_ETC = (
    "alternatives ca-certificates crypto-policies fonts group hosts java* ld.so.cache localtime maven/m2.conf "
    "mime.types nsswitch.conf os-release passwd pki/ca-trust pki/tls/certs protocols services ssl/cert.pem ssl/certs "
    "ssl/openssl.cnf"
)
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8", "TERM": "dumb"}
_INSTALL = "Install it with `apt install bubblewrap` or `dnf install bubblewrap`."
_AS_ROOT = "Linux does not limit root's processes, so they are only counted five times a second. Run as another user."
_TOO_OLD = "Linux before 5.14 cannot limit a sandbox's own processes, so they are only counted five times a second."


@dataclass(frozen=True)
class Probe:
    """Whether bubblewrap works on this machine. It is truthy if so. Otherwise `reason` and `remedy` explain."""

    ok: bool
    reason: str = ""
    remedy: str = ""

    def __bool__(self) -> bool:
        return self.ok


class Bubblewrap(Local):
    """A folder of this machine whose commands are isolated by bubblewrap. Make one with `bubblewrap`."""

    walled = True

    def __init__(self, root: StrPath, memory: int | None, processes: int | None) -> None:
        super().__init__(root, {}, write_git=False)
        program = process.find_program("bwrap", self.mounts)
        if not (probe := _probe(program)) or program is None:
            raise unavailable(f"{probe.reason} {probe.remedy}")
        self._program = program
        self._start_folder = self.root
        self._tree = process.Tree(processes, memory)
        self._network = False
        self.offline = True
        if processes and _counts_by_user():
            self.unenforced = (_TOO_OLD,)
        elif processes and os.getuid() == 0:
            self.unenforced = (_AS_ROOT,)

    def widened(
        self,
        *,
        read: Paths = (),
        write: Paths = (),
        env: Environment = (),
        network: bool = False,
        write_git: bool = False,
    ) -> "Bubblewrap":
        """Return a copy that also allows these things, as for one approved command.

        The arguments are those of `bubblewrap`. Backstay's own files stay out of reach.
        """
        wider = copy.copy(self)
        unseen = [
            new
            for new in self._extra_mounts(read, writable=False)
            if not any(within(new.path, m.path) for m in self.mounts)
        ]
        wider.mounts = list(
            {m.path: m for m in (*self.mounts, *unseen, *self._extra_mounts(write, writable=True))}.values()
        )
        wider._env = self._env | variables(env)
        wider._network = flag("network", network) or self._network
        wider.offline = not wider._network
        wider._write_git = flag("write_git", write_git) or self._write_git
        return wider

    def _extra_mounts(self, paths: Paths, writable: bool) -> Iterable[Mount]:
        """Yield the mounts for more paths. Raise DefinitionError for a path that would break the isolation."""
        for path in paths_of("write" if writable else "read", paths):
            given = os.path.normpath(os.path.join(self.root, os.path.expanduser(path)))
            if not os.path.exists(given):
                raise DefinitionError(f"{given!r} does not exist, so the sandbox cannot be given it. Make it first.")
            real = os.path.realpath(given)
            if real == "/" or within(real, "/proc") or any(within(real, own) for own in own_folders()):
                raise DefinitionError(
                    f"{given} would break the isolation or expose Backstay's own files. Name a narrower folder."
                )
            if any(m.writable and within(given, m.path) and not within(real, str(m.host)) for m in self.mounts):
                raise DefinitionError(f"{given} is a link that the agent may have made. If you mean {real}, name that.")
            yield from (Mount(Path(real), place, writable) for place in dict.fromkeys((real, given)))

    def _shared_loopback(self) -> AbstractContextManager[object]:
        if self._network:
            return nullcontext()
        return loopback.shared(self.root, bwrap=[self._program, *_system()], mounts=self.mounts)

    def _run(
        self, command: str, output: OutputBuffer, stop: threading.Event, timeout: float, stopwatch: process.Stopwatch
    ) -> int | Limit:
        # This shell is the init process, so every other process ends with it.
        script = f"{_limits(self._tree)} ({SHELL}); exit $?"
        settings = Path(self.root, SETTINGS)
        mounted = settings.is_file() and not settings.is_symlink()
        with settings_kept([] if mounted else [settings.parent]) as notes, ExitStack() as stack:
            held: list[int] = []
            stack.callback(_close, held)
            joining = [] if self._network else stack.enter_context(loopback.joined(self.root))
            try:
                arguments = self._arguments(held)
            except OSError as error:
                raise unavailable(f"Isolation could not be set up, so the command did not run: {error}.") from None
            if joining:  # It starts in a network that is cut off already, and that it shares with its neighbours.
                arguments.append("--share-net")
            # The options go through a file, since any user can read a command line and the variables may be secrets.
            file = stack.enter_context(open(os.memfd_create("arguments"), "w+b"))
            file.write(b"".join(os.fsencode(argument) + b"\0" for argument in arguments))
            file.seek(0)
            argv = [*joining, self._program, "--args", str(file.fileno()), "/bin/sh", "-c", script, "sh", command]
            handles = [file.fileno(), *held]
            tree = self._tree
            if (call := activity.current()) and launcher.can_trace(_trial(self._program), self.mounts):
                log = stack.enter_context(call.log_handle())
                tracing = launcher.traced(argv, log, call.roots, call.skipped, call.since, ordered_mounts(self.mounts))
                argv, more = stack.enter_context(tracing)
                handles += more
                tree = replace(tree, handles_sigterm=True)
            end = process.run(argv, output.add, stop, timeout, tree, stopwatch, env={}, pass_fds=handles)
        output.add("".join(notes).encode())
        return end

    def _arguments(self, held: list[int]) -> list[str]:
        """Return bubblewrap's options for one command. The handles that they refer to are appended to `held`."""
        arguments = [*_ISOLATION, *_system(), *_etc(_ETC, held)]
        sized = ["--size", str(self._tree.memory)] if self._tree.memory and "--size" in _options(self._program) else []
        arguments += [*sized, "--tmpfs", "/tmp", *sized, "--tmpfs", "/dev/shm"]
        if self._network:
            arguments += ["--share-net", *_etc("resolv.conf", held)]
        mounts = ordered_mounts(self.mounts)
        hidden = {place: path for mount in mounts for path, place in _places(hidden_under(mount.host), mount)}
        hidden |= {path: path for path in hidden_under("/usr") if os.path.exists(path)}
        for mount in ordered_mounts([*mounts, *self._protective_mounts(mounts, hidden)]):
            bind = "--bind" if mount.writable else "--ro-bind"
            # Another command could swap a link in for a path, but not for a handle.
            if "--bind-fd" in _options(self._program):
                held.append(_open_handle(mount.host))
                arguments += [f"{bind}-fd", str(held[-1]), mount.path]
            else:
                arguments += [bind, str(mount.host), mount.path]
        for place, path in hidden.items():
            if any(within(place, other) for other in hidden if other != place) or not os.path.exists(path):
                continue
            if os.path.isdir(path):
                arguments += ["--tmpfs", place, "--remount-ro", place]
            else:
                arguments += ["--ro-bind", "/dev/null", place]
        for name, value in (_ENVIRONMENT | self._env).items():
            arguments += ["--setenv", name, value]
        return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", self._start_folder]

    def _protective_mounts(self, mounts: Sequence[Mount], hidden: dict[str, str]) -> Iterable[Mount]:
        """Yield the mounts that keep protected paths from being changed or moved."""
        names = [SETTINGS] if self._write_git else [SETTINGS, ".git"]
        writable = [mount for mount in mounts if mount.writable]
        read_only = {os.path.realpath(mount.host / name) for mount in writable for name in names}
        read_only = set(filter(os.path.exists, read_only))
        closed = [*read_only, *(str(mount.host) for mount in mounts if not mount.writable)]
        for mount in writable:
            yield from (Mount(Path(path), place, False) for path, place in _places(read_only, mount))
            for path, _ in _places(hidden.values(), mount):
                _reserve(path)
            # Renaming a folder would move a protected path out from under its mount. A folder that is itself a mount
            # cannot be renamed.
            above = {str(up) for path in (*closed, *hidden.values(), self.root) for up in Path(path).parents}
            for path, place in _places(filter(os.path.isdir, above), mount):
                if place != mount.path and not any(
                    within(path, one) and within(one, str(mount.host)) for one in closed
                ):
                    yield Mount(Path(path), place)


def bubblewrap(
    root: StrPath,
    *,
    read: Paths = (),
    write: Paths = (),
    env: Environment = (),
    network: bool = False,
    write_git: bool = False,
    memory: int | str | None = "4g",
    processes: int | None = PROCESSES,
) -> Bubblewrap:
    """Return a sandbox on a folder of this machine, with isolated commands.

    Commands see the folder at its own path, together with the system's programs and nothing else.

    Args:
        read: More paths that commands may read, such as a toolchain. One inside the root becomes read-only.
        write: More paths that commands may change.
        env: Variables for commands: a mapping, or the names of those to inherit.
        network: Share this machine's network, with its loopback.
        write_git: Let commands and the file tools change `.git`.
        memory: For all of a command's processes together: bytes, or a size such as "512m".
        processes: The most processes and threads that a command may have.
    """
    check_amount("processes", processes, whole=True, positive=True)
    narrow = Bubblewrap(root, size_in_bytes(memory), processes)
    # Unlike in `widened`, a path here may make part of the root read-only.
    narrow.mounts = [*narrow.mounts, *narrow._extra_mounts(read, writable=False)]
    return narrow.widened(write=write, env=env, network=network, write_git=write_git)


def probe_bubblewrap() -> Probe:
    """Return whether bubblewrap works here, by the same test that `bubblewrap()` makes before its first use."""
    return _probe(process.find_program("bwrap"))


_working: set[str] = set()


def _probe(program: str | None) -> Probe:
    if sys.platform != "linux":
        return Probe(
            False, "bubblewrap needs Linux.", "Use docker(...) or podman(...), or local(root), which has no isolation."
        )
    if program is None:
        return Probe(False, "bubblewrap is not installed: there is no bwrap on PATH.", _INSTALL)
    if program not in _working:
        try:
            tried = subprocess.run(_trial(program), stdin=subprocess.DEVNULL, capture_output=True, timeout=30, env={})
        except (OSError, subprocess.TimeoutExpired) as error:
            return Probe(False, f"{program} does not run: {error}.", _INSTALL)
        if tried.returncode:
            stderr = tried.stderr.decode(errors="replace").strip()[:500]
            return Probe(False, f"bubblewrap cannot make a sandbox here ({stderr}).", _remedy(stderr))
        _working.add(program)
    return Probe(True)


def _trial(program: str) -> tuple[str, ...]:
    """Return a command line that sets up the isolation and does nothing in it."""
    return program, *_ISOLATION, *_system(), "/bin/sh", "-c", ":"


def _remedy(stderr: str) -> str:
    if "uid map" in stderr or "RTM_NEWADDR" in stderr:
        return (
            "AppArmor probably keeps it from user namespaces, as on Ubuntu 24.04. Give bwrap a profile with the "
            "`userns` rule, or run `sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
        )
    return (
        "It needs user namespaces: run `sysctl user.max_user_namespaces=15000 kernel.unprivileged_userns_clone=1`. "
        "Inside a container, allow them and mounting /proc, or rely on its isolation and use local(root)."
    )


@functools.cache
def _options(program: str) -> frozenset[str]:
    return frozenset(subprocess.run([program, "--help"], capture_output=True, text=True, env={}).stdout.split())


@functools.cache
def _system() -> tuple[str, ...]:
    arguments: list[str] = []
    for path in filter(os.path.exists, _SYSTEM):
        arguments += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    return tuple(arguments)


def _etc(names: str, held: list[int]) -> list[str]:
    """Return the options that expose these parts of /etc.

    Files are copied in, since a mount for each would double the time that a command takes to start.
    """
    arguments: list[str] = []
    for path in (path for name in names.split() for path in glob.glob(f"/etc/{name}")):
        if os.path.isdir(path):
            arguments += ["--ro-bind", path, path]
        elif os.path.islink(path) and within(real := os.path.realpath(path), "/usr"):
            arguments += ["--symlink", real, path]
        elif os.access(path, os.R_OK):
            held.append(os.open(path, os.O_RDONLY))
            arguments += ["--file", str(held[-1]), path]
    return arguments


def _limits(tree: process.Tree) -> str:
    """Return the shell commands that set the resource limits.

    They limit data and not address space, of which Node, Go and Java reserve far more than they use.
    """
    memory = f"ulimit -d {tree.memory // 1024};" if tree.memory else ""
    most = None if _counts_by_user() else tree.processes
    processes = f"ulimit -u {most} || ulimit -p {most};" if most else ""
    return f"{{ ulimit -c 0; {memory} {processes} }} 2>/dev/null;"  # it fails only where the limit is lower already


def _counts_by_user() -> bool:
    """Return whether Linux counts all the user's threads against a limit, so that on a desktop nothing could start."""
    return [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] < [5, 14]


def ordered_mounts(mounts: Iterable[Mount]) -> list[Mount]:
    """Return the mounts with the outer ones first, keeping the last one for each path.

    A link that another mount already shows needs no mount.
    """
    by_place = {mount.path: mount for mount in mounts}
    outer = [*_SYSTEM, *(place for place, mount in by_place.items() if place == str(mount.host))]
    return [
        mount
        for place, mount in sorted(by_place.items())
        if place == str(mount.host) or not any(within(place, other) for other in outer)
    ]


def _places(paths: Iterable[str], mount: Mount) -> list[tuple[str, str]]:
    """Return those of the paths that a mount exposes, each with its path in the sandbox."""
    host = str(mount.host)
    return [(path, mount.path + path[len(host) :]) for path in paths if within(path, host)]


def _open_handle(path: Path) -> int:
    handle = os.open(path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{handle}") != str(path):
        os.close(handle)
        raise OSError(f"{path} has been replaced by a link")
    return handle


def _close(handles: list[int]) -> None:
    for handle in handles:
        os.close(handle)


def _reserve(path: str) -> None:
    """Create an empty file or folder at a hidden path, so that a mount can cover it.

    Otherwise a command could plant a journal file there, which SQLite would replay into the store. An empty one has no
    effect.
    """
    with suppress(FileExistsError, FileNotFoundError):
        if path in own_folders() or path.endswith(("-owners", "-files")):
            os.makedirs(path, 0o700)
        else:
            os.mknod(path, stat.S_IFREG | 0o600)  # opening and closing it could drop SQLite's locks
