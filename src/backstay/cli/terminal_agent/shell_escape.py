"""Runs a command that the user typed after `!`. It is their own, so it has no sandbox and is no part of undo."""

import codecs
import contextlib
import os
import subprocess
import sys

from backstay import InvalidInput

MAX_KEPT = 10_000
_LONGEST_CUT = 1000


def run(command: str) -> str:
    """Run it in the user's shell, show its output as it arrives, and return an account of it for the model."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    kept = ""
    shell = os.environ.get("SHELL") if os.name == "posix" else None
    try:
        process = subprocess.Popen(
            command, shell=True, executable=shell or None, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except (OSError, ValueError) as error:
        raise InvalidInput(f"The command could not be started: {error}. Check SHELL.") from None
    with process:
        assert process.stdout
        try:
            while data := os.read(process.stdout.fileno(), 2**16):
                sys.stderr.write(text := decoder.decode(data))
                sys.stderr.flush()
                kept = (kept + text)[-MAX_KEPT - 1 :]
        except KeyboardInterrupt:  # The command has had it too.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            process.kill()
    if len(kept) > MAX_KEPT:  # The rest of a line that was cut may be half a secret, which nothing would recognise.
        kept = "[earlier output left out]\n" + kept[:_LONGEST_CUT].partition("\n")[2] + kept[_LONGEST_CUT:]
    outcome = f"[exit code {process.returncode}]" if process.returncode >= 0 else "[interrupted]"
    ending = outcome if kept.endswith("\n") or not kept else f"\n{outcome}"
    print(ending, file=sys.stderr, flush=True)
    return f"$ {command}\n{kept}{ending}"
