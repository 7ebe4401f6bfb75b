"""Starts a program under the tracer, where this machine allows that."""

import functools
import importlib.util
import marshal
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import InspectLoader
from types import CodeType
from typing import cast

from backstay.core.paths import within
from backstay.sandbox.base import Mount
from backstay.sandbox.write_trace.log import ENDED, STARTED, WriteLog

_BOOT = """
import marshal, sys
with open(int(sys.argv[1]), "rb") as file:
    modules, settings = marshal.loads(file.read())
for name, code in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main(**settings)
"""


def _compiled(name: str) -> tuple[str, CodeType | None]:
    spec = importlib.util.find_spec(f"{__package__}.{name}")
    assert spec
    return spec.name, cast(InspectLoader, spec.loader).get_code(spec.name)


# The tracer runs outside the isolation, and Backstay may be installed where commands can write. So its code and its
# interpreter are settled here, before the first command.
_MODULES = [_compiled(name) for name in ("log", "syscalls", "ownership", "tracer")]
_PYTHON = os.path.realpath(sys.executable or "/")
_INSTALLATION = (_PYTHON, os.path.realpath(os.__file__))


def can_trace(trial: tuple[str, ...], mounts: Iterable[Mount]) -> bool:
    """Return whether commands with these mounts can be traced. `trial` is a command that does nothing."""
    if any(mount.writable and within(path, str(mount.host)) for mount in mounts for path in _INSTALLATION):
        return False
    return _works(trial)


@contextmanager
def traced(
    argv: Sequence[str],
    log: int,
    roots: Sequence[str],
    skipped: Sequence[str],
    since: int,
    mounts: Iterable[Mount] = (),
) -> Iterator[tuple[list[str], list[int]]]:
    """Yield the command line that runs `argv` under the tracer, and the handles that it must inherit."""
    settings = {
        "argv": list(argv),
        "parent": os.getpid(),
        "handle": log,
        "mounts": {mount.path: str(mount.host) for mount in mounts},
        "roots": list(roots),
        "skipped": list(skipped),
        "since": since,
    }
    with open(os.memfd_create("tracer"), "w+b") as file:
        file.write(marshal.dumps((_MODULES, settings)))
        file.seek(0)
        yield (
            [_PYTHON, "-I", "-S", "-B", "-Wignore", "-X", "utf8", "-c", _BOOT, str(file.fileno())],
            [file.fileno(), log],
        )


@functools.cache
def _works(trial: tuple[str, ...]) -> bool:
    """Return whether tracing works. It fails on an older Linux, with a setuid bwrap, or under another seccomp
    listener.
    """
    is_python = os.path.basename(_PYTHON).startswith("python")
    if not is_python or os.uname().machine not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
        return False
    with open(os.memfd_create("log"), "w+b") as log, traced(trial, log.fileno(), [], [], 0) as (argv, handles):
        try:
            done = subprocess.run(
                argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, env={}, pass_fds=handles
            )
        except (OSError, subprocess.TimeoutExpired):
            return False
        log.seek(0)
        return done.returncode == 0 and WriteLog(log.read()).marks == [STARTED, ENDED]
