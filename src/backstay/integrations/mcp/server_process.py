"""Starts a stdio server so that neither it nor its children outlive this process, however that ends."""

import asyncio
import contextlib
import errno
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence

import anyio

GRACE = 1.0
# This script ends the server's process group when its own input closes, which happens however this process ends.
_WATCHDOG = 'read _; kill -s TERM -- "-$0" && /bin/sleep 1; kill -s KILL -- "-$0"'


if sys.platform == "win32":
    from backstay.sandbox.windows.jobs import CREATION_FLAGS, Job

    @contextlib.asynccontextmanager
    async def started(
        protocol: asyncio.SubprocessProtocol,
        exited: asyncio.Event,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str | None,
    ) -> AsyncIterator[asyncio.SubprocessTransport]:
        """Start a server, and kill it and its children when the block ends."""
        argv = [_program(command[0], env, cwd), *command[1:]]
        with Job() as job:
            process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: protocol, *argv, env=env, cwd=cwd, creationflags=CREATION_FLAGS
            )
            with contextlib.closing(process):
                job.start(process.get_pid())
                try:
                    yield process
                finally:
                    with anyio.move_on_after(5 * GRACE, shield=True):
                        await asyncio.to_thread(job.kill)
                        await exited.wait()

    def _program(name: str, env: Mapping[str, str], cwd: str | None) -> str:
        """Return the file that a name stands for, such as `npx.cmd` for `npx`.

        Windows itself would try only `.exe`, on our PATH instead of the server's, and in our working folder first.
        """
        if os.path.dirname(name):
            folders = [os.path.abspath(cwd or ".")]
        else:
            path = {key.upper(): value for key, value in env.items()}.get("PATH", "")
            folders = [folder for folder in path.split(os.pathsep) if os.path.isabs(folder)]
        extensions = (".exe", ".com", ".cmd", ".bat")
        names = [name] if name.lower().endswith(extensions) else [name + extension for extension in extensions]
        for found in (os.path.join(folder, each) for folder in folders for each in names):
            if os.path.isfile(found):
                return os.path.normpath(found)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)

else:

    @contextlib.asynccontextmanager
    async def started(
        protocol: asyncio.SubprocessProtocol,
        exited: asyncio.Event,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str | None,
    ) -> AsyncIterator[asyncio.SubprocessTransport]:
        """Start a server, and end its process group when the block ends."""
        process, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: protocol, *command, env=env, cwd=cwd, start_new_session=True
        )
        with contextlib.closing(process):
            watchdog = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _WATCHDOG, str(process.get_pid())),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )
            assert watchdog.stdin
            try:
                yield process
            finally:
                watchdog.stdin.close()
                with anyio.move_on_after(5 * GRACE, shield=True):
                    await watchdog.wait()
                    await exited.wait()
