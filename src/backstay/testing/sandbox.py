"""The conformance suite for sandboxes. Every backend that ships passes it, and you can run it on your own."""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Callable, Iterable

from backstay.core.errors import InvalidInput
from backstay.core.names import nearest
from backstay.sandbox import Sandbox, SandboxError
from backstay.sandbox.tools import glob, grep

__all__ = ["CHECKS", "check_sandbox"]

_Check = Callable[[Sandbox, str], Awaitable[None]]
_files: dict[str, _Check] = {}
_commands: dict[str, _Check] = {}
# Two processes that keep a file growing: a child, and a daemon that has left the session and lost its parent.
_BEATING = """cd {here}
beat='n=0; while [ $((n += 1)) -lt 3000 ]; do echo >>"$0"; sleep 0.02; done'
sh -c "$beat" child & ($(command -v setsid) sh -c "$beat" daemon >/dev/null 2>&1 &)
until [ -s child ] && [ -s daemon ]; do sleep 0.01; done; echo started
"""


async def check_sandbox(sandbox: Sandbox, only: Iterable[str] | None = None) -> list[str]:
    """Run the checks, or those named, and return the names of those that ran. Raises an AssertionError if any fail.

    Checks run a few at a time, each in a new folder under the root, which is left behind. Those that need commands are
    passed over if the sandbox runs none.
    """
    checks = _files | (_commands if sandbox.can_execute else {})
    names = list(CHECKS if only is None else only)
    for name in names:
        if name not in CHECKS:
            raise InvalidInput(f"There is no check {name!r}.{nearest(name, CHECKS)}")
    failures: dict[str, Exception] = {}
    turns = asyncio.Semaphore(4)

    async def run(name: str) -> None:
        try:
            async with turns, asyncio.timeout(300):
                await checks[name](sandbox, f"check-{secrets.token_hex(4)}")
        except Exception as error:
            failures[name] = error

    names = [name for name in names if name in checks]
    await asyncio.gather(*map(run, names))
    if failures:
        report = "\n".join(f"{name}: {error!r}" for name, error in failures.items())
        raise AssertionError(report) from ExceptionGroup("The failed checks", list(failures.values()))
    return names


def _among(checks: dict[str, _Check]) -> Callable[[_Check], _Check]:
    return lambda check: checks.setdefault(check.__name__, check)


def _same(found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"expected {expected!r:.300}, found {found!r:.300}")


async def _fails(code: str, call: Awaitable[object]) -> None:
    try:
        result = await call
    except SandboxError as error:
        _same(error.code, code)
    else:
        raise AssertionError(f"expected {code}, but the call returned {result!r:.300}")


async def _shell(box: Sandbox, here: str, command: str) -> str:
    result = await box.execute(f"set -e; mkdir -p {here}; cd {here}; {command}")
    _same((result.exit_code, result.output if result.exit_code else ""), (0, ""))
    return result.output


async def _nothing_beats(box: Sandbox, here: str) -> None:
    before, after = (await _shell(box, here, "cat child daemon | wc -c; sleep 0.3; cat child daemon | wc -c")).split()
    _same(after, before)


@_among(_files)
async def bytes_come_back_as_written(box: Sandbox, here: str) -> None:
    data, path = random.Random(0).randbytes(150_000), f'{here}/new/-it\'s "$x" é*.bin'
    await box.write(path, data)
    _same(await box.read(f"{box.root}/{path}"), data)
    _same(await box.read(path, 100_000, 7), data[100_000:100_007])
    await box.write(path, b"")
    _same(await box.read(path, 5), b"")


@_among(_files)
async def a_folder_lists_what_is_in_it(box: Sandbox, here: str) -> None:
    await box.write(f"{here}/.a b", b"12345")
    await box.write(f"{here}/sub/gone", b"")
    await box.delete(f"{here}/sub/gone")
    found = sorted((entry.name, entry.kind, entry.kind == "file" and entry.size) for entry in await box.entries(here))
    _same(found, [(".a b", "file", 5), ("sub", "folder", False)])
    _same(await box.entries(f"{here}/sub"), [])


@_among(_files)
async def failures_are_typed(box: Sandbox, here: str) -> None:
    await box.write(f"{here}/file", b"")
    await _fails("file_not_found", box.read(f"{here}/no/such"))
    await _fails("is_directory", box.read(here))
    await _fails("is_directory", box.write(here, b""))
    await _fails("not_a_directory", box.entries(f"{here}/file"))
    await _fails("not_a_directory", box.write(f"{here}/file/under", b""))


@_among(_files)
async def paths_stay_in_the_root(box: Sandbox, here: str) -> None:
    for path in (f"../{here}", f"{here}/../../{here}", f"~/{here}", f"{here}\n", f"{here}\0", f"{here}\x1b"):
        await _fails("invalid_path", box.stat(path))
    if box.root != "/":
        await _fails("invalid_path", box.read(f"{box.root}-{here}"))
    _same(await box.resolve(f"./{here}//a/../b"), f"{here}/b")


@_among(_files)
async def searches_find_files_and_lines(box: Sandbox, here: str) -> None:
    await box.write(f"{here}/a/b.py", b"x\r\nf(1)\r\n")
    await box.write(f"{here}/c.txt", "f(22)\n".encode("utf-16"))
    await box.write(f"{here}/node_modules/d.py", b"f(1)\n")
    _same(await glob(box, "*.py", here), f"{here}/a/b.py")
    _same(await grep(box, r"f\(\d+\)$", here, regex=True), f"{here}/a/b.py:2:f(1)\n{here}/c.txt:1:f(22)")
    _same(await grep(box, "F(", here, "*.txt", ignore_case=True), f"{here}/c.txt:1:f(22)")


@_among(_files)
async def a_cancelled_write_does_not_land_later(box: Sandbox, here: str) -> None:
    await box.write(f"{here}/file", b"old")
    writing = asyncio.ensure_future(box.write(f"{here}/file", b"new" * 50_000))
    await asyncio.sleep(0.001)
    writing.cancel()
    await asyncio.wait([writing])
    seen = await box.read(f"{here}/file")
    _same(seen in (b"old", b"new" * 50_000), True)
    await asyncio.sleep(0.2)
    _same([(entry.name, entry.size) for entry in await box.entries(here)], [("file", len(seen))])


@_among(_files)
async def commands_run_or_are_refused(box: Sandbox, here: str) -> None:
    if not box.can_execute:
        return await _fails("permission_denied", box.execute("true"))
    await box.write(f"{here}/in", b"from a file\n")
    result = await box.execute(f"cat {here}/in - && pwd && printf 'é \\377' >&2; exit 3")
    return _same((result.exit_code, result.output, result.stopped), (3, f"from a file\n{box.root}\né \ufffd", None))


@_among(_commands)
async def links_are_followed_only_inside_the_root(box: Sandbox, here: str) -> None:
    await _shell(box, here, f"echo 1 >file; ln -s file near; ln -s ../../{here} far; ln -s loop loop; mkfifo pipe")
    await box.write(f"{here}/near", b"2")
    _same(await box.read(f"{here}/file"), b"2")
    await _fails("invalid_path", box.read(f"{here}/loop/under"))
    await _fails("not_a_file", box.read(f"{here}/pipe"))
    if box.root != "/":
        await _fails("invalid_path", box.write(f"{here}/far", b""))


@_among(_commands)
async def a_write_keeps_the_mode(box: Sandbox, here: str) -> None:
    await _shell(box, here, "touch script locked; chmod 751 script; chmod 444 locked")
    await box.write(f"{here}/script", b"new")
    _same((await box.stat(f"{here}/script")).mode, 0o751)
    await _fails("permission_denied", box.write(f"{here}/locked", b"new"))


@_among(_commands)
async def endless_output_is_stopped_and_shortened(box: Sandbox, here: str) -> None:
    result = await box.execute("echo first; head -c 400000000 /dev/zero; sleep 60", timeout=50)
    _same((result.stopped, result.output[:6], len(result.output) < 40_000), ("output", "first\n", True))


@_among(_commands)
async def a_timeout_ends_every_process(box: Sandbox, here: str) -> None:
    for timeout in (0.5, 2, 8, 32):  # until the processes had the time to start
        folder = f"{here}/{timeout}"
        result = await box.execute(f"mkdir -p {folder}; {_BEATING.format(here=folder)} sleep 60", timeout=timeout)
        _same((result.exit_code, result.stopped), (None, "timeout"))
        if result.output:
            break
    _same(result.output, "started\n")
    await _nothing_beats(box, folder)


@_among(_commands)
async def output_is_live_and_a_cancel_ends_every_process(box: Sandbox, here: str) -> None:
    started = asyncio.Event()
    command = f"mkdir {here}; {_BEATING.format(here=here)} sleep 60; touch finished"
    running = asyncio.ensure_future(box.execute(command, on_output=lambda text: started.set()))
    running.add_done_callback(lambda _: started.set())
    await started.wait()
    running.cancel()
    await asyncio.wait([running])
    _same(running.cancelled(), True)
    await _nothing_beats(box, here)
    await _fails("file_not_found", box.stat(f"{here}/finished"))


@_among(_commands)
async def nothing_outlives_its_command(box: Sandbox, here: str) -> None:
    _same((await box.execute(f"mkdir {here}; {_BEATING.format(here=here)}", timeout=30)).exit_code, 0)
    await _nothing_beats(box, here)


CHECKS = (*_files, *_commands)
"""The names of the checks."""
