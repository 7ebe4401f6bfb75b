"""A backend in a named container that is kept between runs. `engines.py` has what podman and Docker each add."""

import hashlib
import json
import os
import posixpath
import re
import subprocess
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from backstay.core.budget import check_amount
from backstay.core.errors import DefinitionError
from backstay.core.forks import ProcessLock
from backstay.sandbox.base import CommandResult, Mount, OnOutput
from backstay.sandbox.blocking_work import in_thread, off_loop
from backstay.sandbox.errors import unavailable
from backstay.sandbox.host_paths import slashed
from backstay.sandbox.options import StrPath, path_of, size_in_bytes
from backstay.sandbox.private import safe_name
from backstay.sandbox.process import find_program
from backstay.sandbox.protected import hidden_under, settings_kept
from backstay.sandbox.shell import BEGIN, REPLY_SECONDS, Shell

_LABEL = "backstay.options"
_CREATE_SECONDS = 900  # the image may have to be pulled
_RACE_SECONDS = 10
# The container's first process. A waiting shell also reaps orphans.
_INIT = 'mkdir -m 1777 /tmp; mkdir -p "$0"; trap exit TERM; while :; do sleep 3600 & wait; done'


@dataclass(frozen=True)
class Specification:
    """What a container is made from, as the user gave it and after it has been checked."""

    name: str
    image: str
    mounts: Sequence[Mount]
    workdir: str
    network: str
    user: str | int | None
    memory: int | None
    cpus: float | None
    run_args: Sequence[str]


class Container(Shell):
    """A container, which is driven through its engine's command line.

    Files are accessed through the container too, so they have its owners and its mounts.
    """

    walled = True
    _piece = 4 * 2**20
    _holds_input = True
    _engine: ClassVar[str]
    _plain_name: ClassVar[str] = r"[A-Za-z0-9][\w.-]{0,99}"
    _how_to_install: ClassVar[str]
    _what_limits_need: ClassVar[str]
    # Options that keep the engine from passing this machine's proxies in, since they may hold passwords.
    _without_proxies: ClassVar[Sequence[str]]

    def __init__(self, wanted: Specification) -> None:
        super().__init__(lambda script, seconds: in_thread(self._exec, script, seconds), wanted.workdir)
        is_plain = re.fullmatch(self._plain_name, wanted.name, re.ASCII)
        self.name = wanted.name if is_plain else safe_name(wanted.name)
        self.mounts = wanted.mounts
        self._wanted = wanted
        chosen = {"network": wanted.network, "user": wanted.user, "memory": wanted.memory, "cpus": wanted.cpus}
        self._options = [
            *(f"--{option}={value}" for option, value in chosen.items() if value is not None),
            *sorted(f"--volume={_volume(mount)}" for mount in wanted.mounts),
            "--security-opt=no-new-privileges",
            *self._without_proxies,
            *wanted.run_args,
            *("--entrypoint=sh", "--", wanted.image, "-c", _INIT, wanted.workdir),
        ]
        self.offline = [each for each in self._options if each.startswith("--net")] == ["--network=none"]
        self._digest = hashlib.sha256(json.dumps(self._options).encode()).hexdigest()
        self._id: str | None = None
        self._lock = ProcessLock()

    def __repr__(self) -> str:
        return f"{self._engine}(name={self.name!r})"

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
                    raise unavailable(
                        f"Backstay did not make the container {self.name}. Use `{self._engine} rm` on it."
                    )
                done = self._call("rm", "--force", "--volumes", found["Id"])
                if done.returncode and self._inspect():  # It is no failure if another process removed it first.
                    raise unavailable(f"{self._engine} could not remove the container {self.name}: {_stderr_of(done)}")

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
            done = self._call(*argv, script=script, seconds=seconds)
            if BEGIN.encode() in done.stdout:  # otherwise nothing ran, so it is safe to try again
                return done.stdout
        raise unavailable(f"Nothing can be run in the container {self.name}: {_stderr_of(done)}")

    def _start(self) -> str:
        with self._lock:
            found = self._inspect() or self._create()
            if (found["Config"]["Labels"] or {}).get(_LABEL) != self._digest:
                raise unavailable(
                    f"The container {self.name} was made with other options. Give the same ones, choose another name, "
                    "or delete it with remove()."
                )
            if not found["State"]["Running"]:
                self._run_or_raise("unpause" if found["State"]["Paused"] else "start", found["Id"])
            self.unenforced = [
                f"The {name} limit of the container {self.name} is not enforced. {self._what_limits_need}"
                for name in self._dropped_limits(found["HostConfig"])
            ]
            for sentence in self.unenforced:
                warnings.warn(sentence, RuntimeWarning, stacklevel=1)
            self._id = str(found["Id"])
            return self._id

    def _create(self) -> dict[str, Any]:
        # The wait is set here, since `rm` takes none before podman 4.
        own = f"--name={self.name}", f"--label={_LABEL}={self._digest}", "--stop-timeout=0"
        made = self._call("create", *own, *self._local_options(), *self._options, seconds=_CREATE_SECONDS)
        # It is no failure if another process made it first. Docker takes the name before it can show the container.
        deadline = time.monotonic() + (_RACE_SECONDS if b"already in use" in made.stderr else 0)
        while (found := self._inspect()) is None:
            if time.monotonic() >= deadline:
                raise unavailable(f"{self._engine} could not make the container {self.name}: {_stderr_of(made)}")
            time.sleep(0.1)
        return found

    def _local_options(self) -> Sequence[str]:
        """Return the options that depend on how the engine is set up on this machine."""
        return ()

    def _dropped_limits(self, applied: Mapping[str, Any]) -> list[str]:
        dropped = []
        if self._wanted.memory and not applied.get("Memory"):
            dropped.append("memory")
        if self._wanted.cpus and not (applied.get("CpuQuota") or applied.get("NanoCpus")):
            dropped.append("cpus")
        return dropped

    def _inspect(self) -> dict[str, Any] | None:
        done = self._call("container", "inspect", self.name)
        if done.returncode and not re.search(b"(?i)no such (container|object)", done.stderr):
            raise unavailable(f"{self._engine} does not work here: {_stderr_of(done)} Check `{self._engine} info`.")
        # An engine also takes a name for the start of an id. Docker puts a slash before each name.
        return next((one for one in json.loads(done.stdout or "[]") if one["Name"].lstrip("/") == self.name), None)

    def _run_or_raise(self, *arguments: str) -> bytes:
        if (done := self._call(*arguments)).returncode:
            raise unavailable(f"`{self._engine} {arguments[0]}` failed for {self.name}: {_stderr_of(done)}")
        return done.stdout

    def _call(
        self, *arguments: str, script: str = "", seconds: float = REPLY_SECONDS
    ) -> "subprocess.CompletedProcess[bytes]":
        if (program := find_program(self._engine, self.mounts)) is None:
            raise unavailable(f"{self._engine} is not installed. {self._how_to_install}")
        argv = [program, *arguments]
        pipe = subprocess.PIPE
        with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as process:
            assert process.stdin is not None
            held = os.dup(process.stdin.fileno())
            try:
                output, errors = process.communicate(f"{script}\n".encode(), seconds)
            except subprocess.TimeoutExpired:
                process.kill()
                raise unavailable(
                    f"{self._engine} {arguments[0]} did not end in {seconds:g} s. Check `{self._engine} ps`."
                ) from None
            finally:
                os.close(held)
        return subprocess.CompletedProcess(argv, process.returncode, output, errors)


def specification(
    name: str,
    image: str,
    mounts: Mapping[StrPath, str] | Iterable[str | Mount] | None,
    workdir: StrPath | None,
    network: str,
    user: str | int | None,
    memory: int | str | None,
    cpus: float | None,
    run_args: Sequence[str] | None,
) -> Specification:
    """Check the arguments of `podman` or `docker`, and fill in the defaults."""
    if not (name and isinstance(name, str) and image and isinstance(image, str)) or isinstance(run_args, str):
        raise DefinitionError("A container needs a name and an image as strings, and run_args as a list of strings.")
    if not (network and isinstance(network, str)):
        raise DefinitionError(f"network takes the engine's own names, such as 'none' or 'host', not {network!r:.80}.")
    check_amount("cpus", cpus, positive=True)
    if isinstance(mounts, Mapping):
        mounts = [f"{os.fspath(host)}:{path}" for host, path in mounts.items()]
    mounted = [_mount(one) for one in ([mounts] if isinstance(mounts, str | Path | Mount) else mounts or ())]
    if workdir:
        workdir = slashed(path_of("workdir", workdir))
    elif mounted:
        workdir = mounted[0].path
    else:
        workdir = "/workspace"
    cpus = cpus and float(cpus)
    return Specification(
        name, image, mounted, workdir, network, user, size_in_bytes(memory), cpus, (*(run_args or ()),)
    )


def _mount(given: object) -> Mount:
    text = _volume(given) if isinstance(given, Mount) else str(given)
    drive, rest = os.path.splitdrive(text)
    found = re.fullmatch(r"([^:]+):(/[^:]*)(?::(ro|rw))?", rest)
    host = os.path.realpath(os.path.expanduser(drive + found[1])) if found else ""
    if not found or ":" in os.path.splitdrive(host)[1]:
        raise DefinitionError(f"{text!r} is no mount. Write 'folder:/path' or 'folder:/path:ro', with no other colon.")
    if not os.path.exists(host):
        raise DefinitionError(f"{host} does not exist, so it cannot be mounted. Make it first.")
    return Mount(Path(host), posixpath.normpath(found[2]), found[3] != "ro")


def _volume(mount: Mount) -> str:
    return f"{mount.host}:{mount.path}:{'rw' if mount.writable else 'ro'}"


def _stderr_of(done: "subprocess.CompletedProcess[bytes]") -> str:
    return done.stderr.decode(errors="replace").strip()[-1000:]
