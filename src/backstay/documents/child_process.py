"""Runs a conversion in a process of its own, which is killed when it takes too much time or memory.

A small file can make a converter's library work for hours or fill the memory, in more ways than checks of the file
could foresee. A thread could not be stopped.
"""

import contextlib
import json
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from backstay.documents.limits import DocumentTooLarge, UnreadableDocument

SECONDS = 60
MAX_MEMORY_MIB = 1024
_POLL_SECONDS = 0.02
# The timer ends a child whose parent was killed. The empty package saves the time to import all of Backstay. The
# parent's paths come last, since one may be a folder in which a model writes.
_PROGRAM = """
import faulthandler, json, pickle, sys, types
seconds, package, *paths = sys.argv[1:]
faulthandler.dump_traceback_later(float(seconds), exit=True)
sys.path += paths
sys.modules["backstay"] = types.ModuleType("backstay")
sys.modules["backstay"].__path__ = [package]
from backstay.documents.limits import UnreadableDocument
function, arguments = pickle.loads(sys.stdin.buffer.read())
output, sys.stdout = sys.stdout, sys.stderr
try:
    json.dump({"text": function(*arguments)}, output)
except UnreadableDocument as error:
    json.dump({"refusal": str(error)}, output)
output.close()
"""


def run(function: Callable[..., str], *arguments: object) -> str:
    """Return the text that a module's function gives. Raise its `UnreadableDocument`, or one for a limit."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return function(*arguments)  # The executable is an application that embeds Python.
    package = str(Path(__file__).parents[1])
    command = [sys.executable, "-I", "-c", _PROGRAM, str(2 * SECONDS), package, *map(str, sys.path)]
    try:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    except OSError as error:
        raise UnreadableDocument(f"was not read, since no process could be started ({error}). Try again.") from None
    with child:
        try:
            output = _output_of(child, pickle.dumps((function, arguments)))
        finally:
            child.kill()
    if child.returncode:
        raise UnreadableDocument(f"was not read, since its converter ended with status {child.returncode}. Try again.")
    answer: dict[str, str] = json.loads(output.splitlines()[-1])  # A site's start-up code may have printed before it.
    if "refusal" in answer:
        raise UnreadableDocument(answer["refusal"])
    return answer["text"]


def _output_of(child: "subprocess.Popen[bytes]", request: bytes) -> bytes:
    deadline = time.monotonic() + SECONDS
    assert child.stdin
    with contextlib.suppress(OSError):  # It has ended, and its status says so.
        child.stdin.write(request)
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=_POLL_SECONDS)[0]
        if _memory_of(child.pid) > MAX_MEMORY_MIB * 2**20:
            raise DocumentTooLarge(f"{MAX_MEMORY_MIB:,} MiB of memory to read")
    raise DocumentTooLarge(f"{SECONDS} s to read")


def _memory_of(pid: int) -> int:
    import psutil

    try:
        process = psutil.Process(pid)
        # On Windows, a virtual environment's Python starts the real one.
        family = [process, *process.children()] if sys.platform == "win32" else [process]
        return sum(each.memory_info().rss for each in family)
    except psutil.Error:
        return 0
