"""Real worker processes, forked from a warm parent so that each costs milliseconds, and the world they act on."""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path

processes = multiprocessing.get_context("forkserver")
_WARM = ["aiohttp", "backstay.testing", "backstay.models.chat", "tests.durability.kills"]
processes.set_forkserver_preload(_WARM + ["pytest"] * ("pytest" in sys.modules))
PATIENCE = 60


class Workers(contextlib.ExitStack):
    """Starts processes, and kills those that are left at the end."""

    def start(self, function, *arguments):
        process = processes.Process(target=function, args=arguments, daemon=True)
        process.start()
        self.callback(kill, process)
        return process

    def run(self, function, *arguments):
        """Its exit code."""
        return finish(self.start(function, *arguments))


def kill(process):
    process.kill()
    process.join()


def finish(process):
    process.join(PATIENCE)
    return process.exitcode


class World:
    """A file of lines that every process appends to. A line is one system call, so a kill leaves all of it or none."""

    def __init__(self, folder):
        self.path = Path(folder) / "world.txt"
        self.store = Path(folder) / "agents.db"
        self.path.touch()

    def add(self, *words):
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, f"{' '.join(map(str, words))}\n".encode())
        os.close(descriptor)

    def lines(self, *start):
        """The words of each line that starts with these."""
        lines = (line.split() for line in self.path.read_text().split("\n")[:-1])
        return [words for words in lines if words[: len(start)] == [*map(str, start)]]

    def count(self, *start):
        return len(self.lines(*start))
