"""The conformance suite for sandboxes. Every backend that ships passes it, and you can run it on your own."""

import asyncio
import random
import secrets
import sys
from collections.abc import Awaitable, Callable, Iterable

from backstay.core.errors import InvalidInput
from backstay.core.names import nearest
from backstay.sandbox import Sandbox, SandboxError, start_command
from backstay.sandbox.tools import glob, grep

__all__ = ["CHECKS", "check_sandbox"]

_Check = Callable[[Sandbox, str], Awaitable[None]]
_FILE_CHECKS: dict[str, _Check] = {}
_COMMAND_CHECKS: dict[str, _Check] = {}
# Two processes that keep a file growing: a child, and a daemon that has left the session and lost its parent.
_START_WRITERS = """cd {here}
beat='n=0; while [ $((n += 1)) -lt 3000 ]; do echo >>"$0"; sleep 0.02; done'
sh -c "$beat" child & ($(command -v setsid) sh -c "$beat" daemon >/dev/null 2>&1 &)
until [ -s child ] && [ -s daemon ]; do sleep 0.01; done; echo started
"""


async def check_sandbox(sandbox: Sandbox, only: Iterable[str] | None = None) -> list[str]:
    """Run the checks, or those named, and return the names of those that ran. Raises an AssertionError if any fail.

    Checks run a few at a time, each in a new folder under the root, which is left behind. Those that need commands are
    skipped if the sandbox runs none.
    """
    checks = _FILE_CHECKS | (_COMMAND_CHECKS if sandbox.can_execute else {})
    names = list(CHECKS if only is None else only)
    for name in names:
        if name not in CHECKS:
            raise InvalidInput(f"There is no check {name!r}.{nearest(name, CHECKS)}")
    failures: dict[str, Exception] = {}
    slots = asyncio.Semaphore(4)

    async def run(name: str) -> None:
        try:
            async with slots, asyncio.timeout(300):
                await checks[name](sandbox, f"check-{secrets.token_hex(4)}")
        except Exception as error:
            failures[name] = error

    names = [name for name in names if name in checks]
    await asyncio.gather(*map(run, names))
    if failures:
        report = "\n".join(f"{name}: {error!r}" for name, error in failures.items())
        raise AssertionError(report) from ExceptionGroup("The failed checks", list(failures.values()))
    return names


def _check_in(checks: dict[str, _Check]) -> Callable[[_Check], _Check]:
    return lambda check: checks.setdefault(check.__name__, check)


def _assert_equal(found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"expected {expected!r:.300}, found {found!r:.300}")


async def _assert_fails(code: str, call: Awaitable[object]) -> None:
    try:
        result = await call
    except SandboxError as error:
        _assert_equal(error.code, code)
    else:
        raise AssertionError(f"expected {code}, but the call returned {result!r:.300}")


async def _shell(sandbox: Sandbox, here: str, command: str) -> str:
    result = await sandbox.execute(f"set -e; mkdir -p {here}; cd {here}; {command}")
    _assert_equal((result.exit_code, result.output if result.exit_code else ""), (0, ""))
    return result.output


async def _assert_writers_ended(sandbox: Sandbox, here: str) -> None:
    before, after = (
        await _shell(sandbox, here, "cat child daemon | wc -c; sleep 0.3; cat child daemon | wc -c")
    ).split()
    _assert_equal(after, before)


@_check_in(_FILE_CHECKS)
async def bytes_come_back_as_written(sandbox: Sandbox, here: str) -> None:
    name = "-it's $x é.bin" if sys.platform == "win32" else '-it\'s "$x" é*.bin'
    data, path = random.Random(0).randbytes(150_000), f"{here}/new/{name}"
    await sandbox.write(path, data)
    _assert_equal(await sandbox.read(f"{sandbox.root}/{path}"), data)
    _assert_equal(await sandbox.read(path, 100_000, 7), data[100_000:100_007])
    await sandbox.write(path, b"")
    _assert_equal(await sandbox.read(path, 5), b"")


@_check_in(_FILE_CHECKS)
async def a_folder_lists_what_is_in_it(sandbox: Sandbox, here: str) -> None:
    await sandbox.write(f"{here}/.a b", b"12345")
    await sandbox.write(f"{here}/sub/gone", b"")
    await sandbox.delete(f"{here}/sub/gone")
    found = sorted(
        (entry.name, entry.kind, entry.kind == "file" and entry.size) for entry in await sandbox.entries(here)
    )
    _assert_equal(found, [(".a b", "file", 5), ("sub", "folder", False)])
    _assert_equal(await sandbox.entries(f"{here}/sub"), [])


@_check_in(_FILE_CHECKS)
async def failures_are_typed(sandbox: Sandbox, here: str) -> None:
    await sandbox.write(f"{here}/file", b"")
    await _assert_fails("file_not_found", sandbox.read(f"{here}/no/such"))
    await _assert_fails("is_directory", sandbox.read(here))
    await _assert_fails("is_directory", sandbox.write(here, b""))
    await _assert_fails("not_a_directory", sandbox.entries(f"{here}/file"))
    await _assert_fails("not_a_directory", sandbox.write(f"{here}/file/under", b""))


@_check_in(_FILE_CHECKS)
async def paths_stay_in_the_root(sandbox: Sandbox, here: str) -> None:
    for path in (f"../{here}", f"{here}/../../{here}", f"~/{here}", f"{here}\n", f"{here}\0", f"{here}\x1b"):
        await _assert_fails("invalid_path", sandbox.stat(path))
    if sandbox.root != "/":
        await _assert_fails("invalid_path", sandbox.read(f"{sandbox.root}-{here}"))
    _assert_equal(await sandbox.resolve(f"./{here}//a/../b"), f"{here}/b")


@_check_in(_FILE_CHECKS)
async def searches_find_files_and_lines(sandbox: Sandbox, here: str) -> None:
    await sandbox.write(f"{here}/a/b.py", b"x\r\nf(1)\r\n")
    await sandbox.write(f"{here}/c.txt", "f(22)\n".encode("utf-16"))
    await sandbox.write(f"{here}/node_modules/d.py", b"f(1)\n")
    _assert_equal(await glob(sandbox, "*.py", here), f"{here}/a/b.py")
    _assert_equal(await grep(sandbox, r"f\(\d+\)$", here, regex=True), f"{here}/a/b.py:2:f(1)\n{here}/c.txt:1:f(22)")
    _assert_equal(await grep(sandbox, "F(", here, "*.txt", ignore_case=True), f"{here}/c.txt:1:f(22)")


@_check_in(_FILE_CHECKS)
async def searches_honour_gitignore(sandbox: Sandbox, here: str) -> None:
    await sandbox.write(f"{here}/.gitignore", b"dist/\n*.log\n")
    await sandbox.write(f"{here}/src/.gitignore", b"!kept.log\n")
    for name in ("dist/a.js", "src/a.log", "src/kept.log"):
        await sandbox.write(f"{here}/{name}", b"found\n")
    _assert_equal(await grep(sandbox, "found", here), f"{here}/src/kept.log:1:found")
    _assert_equal(await glob(sandbox, "*.js", here, ignored=True), f"{here}/dist/a.js")


@_check_in(_FILE_CHECKS)
async def a_cancelled_write_does_not_land_later(sandbox: Sandbox, here: str) -> None:
    await sandbox.write(f"{here}/file", b"old")
    writing = asyncio.ensure_future(sandbox.write(f"{here}/file", b"new" * 50_000))
    await asyncio.sleep(0.001)
    writing.cancel()
    await asyncio.wait([writing])
    seen = await sandbox.read(f"{here}/file")
    _assert_equal(seen in (b"old", b"new" * 50_000), True)
    await asyncio.sleep(0.2)
    _assert_equal([(entry.name, entry.size) for entry in await sandbox.entries(here)], [("file", len(seen))])


@_check_in(_FILE_CHECKS)
async def commands_run_or_are_refused(sandbox: Sandbox, here: str) -> None:
    if not sandbox.can_execute:
        return await _assert_fails("permission_denied", sandbox.execute("true"))
    await sandbox.write(f"{here}/in", b"from a file\n")
    result = await sandbox.execute(f"cat {here}/in - && pwd && printf 'é \\377' >&2; exit 3")
    return _assert_equal(
        (result.exit_code, result.output, result.stopped), (3, f"from a file\n{sandbox.root}\né \ufffd", None)
    )


@_check_in(_COMMAND_CHECKS)
async def links_are_followed_only_inside_the_root(sandbox: Sandbox, here: str) -> None:
    await _shell(sandbox, here, f"echo 1 >file; ln -s file near; ln -s ../../{here} far; ln -s loop loop; mkfifo pipe")
    await sandbox.write(f"{here}/near", b"2")
    _assert_equal(await sandbox.read(f"{here}/file"), b"2")
    await _assert_fails("invalid_path", sandbox.read(f"{here}/loop/under"))
    await _assert_fails("not_a_file", sandbox.read(f"{here}/pipe"))
    if sandbox.root != "/":
        await _assert_fails("invalid_path", sandbox.write(f"{here}/far", b""))


@_check_in(_COMMAND_CHECKS)
async def a_write_keeps_the_mode(sandbox: Sandbox, here: str) -> None:
    await _shell(sandbox, here, "touch script locked; chmod 751 script; chmod 444 locked")
    await sandbox.write(f"{here}/script", b"new")
    _assert_equal((await sandbox.stat(f"{here}/script")).mode, 0o751)
    await _assert_fails("permission_denied", sandbox.write(f"{here}/locked", b"new"))


@_check_in(_COMMAND_CHECKS)
async def endless_output_is_stopped_and_shortened(sandbox: Sandbox, here: str) -> None:
    result = await sandbox.execute("echo first; head -c 400000000 /dev/zero; sleep 60", timeout=50)
    _assert_equal((result.stopped, result.output[:6], len(result.output) < 40_000), ("output", "first\n", True))


@_check_in(_COMMAND_CHECKS)
async def a_timeout_ends_every_process(sandbox: Sandbox, here: str) -> None:
    for timeout in (0.5, 2, 8, 32):  # until the processes had the time to start
        folder = f"{here}/{timeout}"
        result = await sandbox.execute(
            f"mkdir -p {folder}; {_START_WRITERS.format(here=folder)} sleep 60", timeout=timeout
        )
        _assert_equal((result.exit_code, result.stopped), (None, "timeout"))
        if result.output:
            break
    _assert_equal(result.output, "started\n")
    await _assert_writers_ended(sandbox, folder)


@_check_in(_COMMAND_CHECKS)
async def output_is_live_and_a_cancel_ends_every_process(sandbox: Sandbox, here: str) -> None:
    started = asyncio.Event()
    command = f"mkdir {here}; {_START_WRITERS.format(here=here)} sleep 60; touch finished"
    running = asyncio.ensure_future(sandbox.execute(command, on_output=lambda text: started.set()))
    running.add_done_callback(lambda _: started.set())
    await started.wait()
    running.cancel()
    await asyncio.wait([running])
    _assert_equal(running.cancelled(), True)
    await _assert_writers_ended(sandbox, here)
    await _assert_fails("file_not_found", sandbox.stat(f"{here}/finished"))


@_check_in(_COMMAND_CHECKS)
async def nothing_outlives_its_command(sandbox: Sandbox, here: str) -> None:
    _assert_equal((await sandbox.execute(f"mkdir {here}; {_START_WRITERS.format(here=here)}", timeout=30)).exit_code, 0)
    await _assert_writers_ended(sandbox, here)


@_check_in(_COMMAND_CHECKS)
async def a_background_command_lasts_until_it_is_stopped(sandbox: Sandbox, here: str) -> None:
    answer = "until [ -e question ]; do sleep 0.01; done; cat question; sleep 600"
    running = await start_command(sandbox, f"mkdir {here}; {_START_WRITERS.format(here=here)} {answer}")
    try:
        await running.wait(120, until="started\n")
        _assert_equal(running.read(), "started\n")
        await _shell(sandbox, here, "echo asked >draft; mv draft question")
        await running.wait(120, until="asked\n")
        _assert_equal((running.read(), running.is_running), ("asked\n", True))
    finally:
        await running.stop()
    _assert_equal((running.is_running, running.result, running.error), (False, None, None))
    await _assert_writers_ended(sandbox, here)


@_check_in(_COMMAND_CHECKS)
async def a_background_command_shares_the_loopback_and_reports_its_end(sandbox: Sandbox, here: str) -> None:
    network = "readlink /proc/self/ns/net || echo no namespaces"
    running = await start_command(sandbox, f"{network}; until [ -e {here}/done ]; do sleep 0.01; done; exit 3")
    try:
        seen_by_next = await _shell(sandbox, here, f"{network}; touch done")
        await running.wait(120)
    finally:
        await running.stop()
    _assert_equal((running.read(), running.result and running.result.exit_code), (seen_by_next, 3))


CHECKS = (*_FILE_CHECKS, *_COMMAND_CHECKS)
"""The names of the checks."""
