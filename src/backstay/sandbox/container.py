"""A backend in a named podman container that is kept between runs."""

import hashlib
import json
import os
import re
import subprocess
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from backstay.core.budget import check_amount
from backstay.core.errors import DefinitionError
from backstay.sandbox.base import CommandResult, Mount, OnOutput
from backstay.sandbox.blocking_work import in_thread, off_loop
from backstay.sandbox.errors import unavailable
from backstay.sandbox.options import StrPath, path_of, size_in_bytes
from backstay.sandbox.private import safe_name
from backstay.sandbox.process import find_program
from backstay.sandbox.protected import hidden_under, settings_kept
from backstay.sandbox.shell import BEGIN, REPLY_SECONDS, Shell

_LABEL = "backstay.options"
_CREATE_SECONDS = 900  # the image may have to be pulled
# The container's first process. A waiting shell also reaps orphans.
_INIT = 'mkdir -m 1777 /tmp; mkdir -p "$0"; trap exit TERM; while :; do sleep 3600 & wait; done'


class Podman(Shell):
    """A podman container. Make one with `podman`.

    Files are accessed through the container too, so they have its owners and its mounts.
    """

    walled = True
    _piece = 4 * 2**20
    _holds_input = True

    def __init__(
        self, name: str, workdir: str, mounts: Sequence[Mount], options: list[str], limits: dict[str, str]
    ) -> None:
        super().__init__(lambda script, seconds: in_thread(self._exec, script, seconds), workdir)
        self.name = name if re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII) else safe_name(name)
        self.mounts = mounts
        self._options = options
        self.offline = [each for each in options if each.startswith("--net")] == ["--network=none"]
        self._limits = limits
        self._digest = hashlib.sha256(json.dumps(options).encode()).hexdigest()
        self._id: str | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"podman(name={self.name!r})"

    def host_folders(self) -> Sequence[Path]:
        """Return the mounted paths. A container is tied to its machine even if there are none.

        :meta private:
        """
        return [mount.host for mount in self.mounts]

    def remove(self) -> None:
        """Delete the container, if there is one, and block until that is done. Mounted folders are kept."""
        with self._lock:
            self._id = None
            if found := self._inspect():
                if _LABEL not in (found["Config"]["Labels"] or {}):
                    raise unavailable(f"Backstay did not make the container {self.name}. Remove it with `podman rm`.")
                self._run_or_raise("rm", "--force", "--ignore", "--volumes", found["Id"])

    async def execute(self, command: str, *, timeout: float = 120, on_output: OnOutput | None = None) -> CommandResult:
        """Run a shell command in the container, and return how it ended. A change to `backstay.toml` is undone."""
        await self._ensure_ready()
        stack = ExitStack()
        try:
            folders = [mount.host for mount in self.mounts if mount.writable]
            notes = await off_loop(stack.enter_context, settings_kept(folders))
            result = await super().execute(command, timeout=timeout, on_output=on_output)
        finally:
            await off_loop(stack.close)
        return replace(result, output=result.output + "".join(notes))

    async def _ask(self, script: str, path: str = ".", seconds: float = REPLY_SECONDS, /, **values: object) -> bytes:
        await self._ensure_ready()
        return await super()._ask(script, path, seconds, **values)

    async def _ensure_ready(self) -> None:
        if self._id is None:
            # This comes before a call's timeout starts, as the image may have to be pulled.
            await in_thread(self._start)

    def _exec(self, script: str, seconds: float) -> bytes:
        # A mount that hid a store would stop hiding it as soon as SQLite replaced the file, because the container is
        # kept.
        for mount in self.mounts:
            if hidden := hidden_under(mount.host):
                raise unavailable(
                    f"The mount {mount.host} holds Backstay's own {hidden[0]}. Keep that elsewhere, or mount less."
                )
        for known in (self._id, None):
            argv = ("exec", "--interactive", known or self._start(), "sh", "-s")
            done = self._podman(*argv, script=script, seconds=seconds)
            if BEGIN.encode() in done.stdout:  # otherwise nothing ran, so it is safe to try again
                return done.stdout
        raise unavailable(f"Nothing can be run in the container {self.name}: {_stderr_of(done)}")

    def _start(self) -> str:
        with self._lock:
            found = self._inspect()
            if found is None:
                # The wait is set here, since `rm` takes none before podman 4.
                own = f"--name={self.name}", f"--label={_LABEL}={self._digest}", "--stop-timeout=0"
                made = self._podman("create", *own, *self._options, seconds=_CREATE_SECONDS)
                if (found := self._inspect()) is None:  # it is no failure if another process made it first
                    raise unavailable(f"podman could not make the container {self.name}: {_stderr_of(made)}")
            if (found["Config"]["Labels"] or {}).get(_LABEL) != self._digest:
                raise unavailable(
                    f"The container {self.name} was made with other options. Give the same ones, choose another name, "
                    "or delete it with remove()."
                )
            if not found["State"]["Running"]:
                self._run_or_raise("unpause" if found["State"]["Paused"] else "start", found["Id"])
            dropped = [name for name, field in self._limits.items() if not found["HostConfig"].get(field)]
            self.unenforced = [
                f"The {name} limit of the container {self.name} is not enforced. Rootless podman needs cgroup v2, with "
                "that controller delegated to the user."
                for name in dropped
            ]
            for sentence in self.unenforced:
                warnings.warn(sentence, RuntimeWarning, stacklevel=1)
            self._id = str(found["Id"])
            return self._id

    def _inspect(self) -> dict[str, Any] | None:
        done = self._podman("container", "inspect", self.name)
        if done.returncode and b"no such" not in done.stderr.lower():
            raise unavailable(f"podman does not work here: {_stderr_of(done)} Check `podman info`.")
        # podman also takes a name for the start of an id.
        return next((one for one in json.loads(done.stdout or "[]") if one["Name"] == self.name), None)

    def _run_or_raise(self, *arguments: str) -> None:
        if (done := self._podman(*arguments)).returncode:
            raise unavailable(f"podman could not {arguments[0]} the container {self.name}: {_stderr_of(done)}")

    def _podman(
        self, *arguments: str, script: str = "", seconds: float = REPLY_SECONDS
    ) -> "subprocess.CompletedProcess[bytes]":
        if (program := find_program("podman", self.mounts)) is None:
            raise unavailable("podman is not installed. Install it with `apt install podman` or `brew install podman`.")
        argv = [program, *arguments]
        pipe = subprocess.PIPE
        with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as process:
            assert process.stdin is not None
            held = os.dup(process.stdin.fileno())
            try:
                output, errors = process.communicate(f"{script}\n".encode(), seconds)
            except subprocess.TimeoutExpired:
                process.kill()
                raise unavailable(f"podman {arguments[0]} did not end in {seconds:g} s. Check `podman ps`.") from None
            finally:
                os.close(held)
        return subprocess.CompletedProcess(argv, process.returncode, output, errors)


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
    """Return a sandbox in a container that is created on first use and then kept.

    The container is started again if it has stopped, and created again if it is gone.

    Args:
        name: Any text. Derive it from the run or the thread, and a resumed run finds its own container.
        image: It needs `sh`, with GNU coreutils or BusyBox.
        mounts: `{host: "/path"}` or `["host:/path"]`. Add `:ro` for read-only.
        workdir: The sandbox's root. By default the first mount's path, or /workspace.
        run_args: More options for `podman create`.
    """
    if not (name and isinstance(name, str) and image and isinstance(image, str)) or isinstance(run_args, str):
        raise DefinitionError("podman needs a name and an image as strings, and run_args as a list of strings.")
    if not (network and isinstance(network, str)):
        raise DefinitionError(f"network takes podman's own names, such as 'none' or 'host', not {network!r:.80}.")
    check_amount("cpus", cpus, positive=True)
    if isinstance(mounts, Mapping):
        mounts = [f"{os.fspath(host)}:{path}" for host, path in mounts.items()]
    mounted = [_mount(one) for one in ([mounts] if isinstance(mounts, str | Path | Mount) else mounts or ())]
    if workdir:
        workdir = path_of("workdir", workdir)
    elif mounted:
        workdir = mounted[0].path
    else:
        workdir = "/workspace"
    chosen = {"network": network, "user": user, "memory": size_in_bytes(memory), "cpus": cpus and float(cpus)}
    options = [f"--{option}={value}" for option, value in chosen.items() if value is not None]
    options += sorted(f"--volume={one.host}:{one.path}:{'rw' if one.writable else 'ro'}" for one in mounted)
    options += [
        "--security-opt=no-new-privileges",
        "--http-proxy=false",
        *(run_args or ()),
        "--entrypoint=sh",
        "--",
        image,
    ]
    options += ["-c", _INIT, workdir]
    limits = {limit: field for limit, field in {"memory": "Memory", "cpus": "CpuQuota"}.items() if chosen[limit]}
    return Podman(name, workdir, mounted, options, limits)


def _mount(given: object) -> Mount:
    text = f"{given.host}:{given.path}:{'rw' if given.writable else 'ro'}" if isinstance(given, Mount) else str(given)
    found = re.fullmatch(r"([^:]+):(/[^:]*)(?::(ro|rw))?", text)
    host = os.path.realpath(os.path.expanduser(found[1])) if found else ""
    if not found or ":" in host:
        raise DefinitionError(f"{text!r} is no mount. Write 'folder:/path' or 'folder:/path:ro', with no other colon.")
    if not os.path.exists(host):
        raise DefinitionError(f"{host} does not exist, so it cannot be mounted. Make it first.")
    return Mount(Path(host), os.path.normpath(found[2]), found[3] != "ro")


def _stderr_of(done: "subprocess.CompletedProcess[bytes]") -> str:
    return done.stderr.decode(errors="replace").strip()[-1000:]
