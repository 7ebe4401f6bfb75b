"""The tutorial, followed as a reader follows it: in an empty folder, at a terminal, and with a real `kill -9`.

A `python` block is saved under its title, or appended if the title ends in "(continued)". In a `console` block, each
line after `$ ` is run, and the lines below it are what it must print.
"""

import os
import re
import signal
import sys
import threading
from pathlib import Path

import pexpect
import pytest

from tests.cli.conftest import ModelServer, call
from tests.components import ROOT
from tests.waiting import PATIENCE

TUTORIAL = (ROOT / "docs/tutorial.md").read_text("utf-8")
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)
QUESTION = re.compile(r"(.*\? \[y\]es.*: )(\w)")
# What differs from one reader to the next. Once an id has been seen, it must stay the same.
ID = re.compile(r"((?<=run_)[0-9a-f]{16}|(?<=approval_)[0-9a-f]{16}|(?<=key )[0-9a-f]+|(?<=kill -9 )\d+)")
TOKEN_COUNTS = re.compile(r"\d+ tokens in, \d+ out")


class Reader:
    """Follows the blocks of a page in a folder."""

    def __init__(self, folder):
        self.folder = folder
        self.ids = {}
        self.terminals = []
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = {**os.environ, "PATH": path, "TERM": "dumb", "PYTHONUTF8": "1", "MODEL": "", "PAUSE": ""}

    def follow(self, text):
        for language, title, body in BLOCK.findall(text):
            if language == "python":
                self.save(title, body)
            elif language == "console":
                for step in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                    command, *shown = step.splitlines()
                    self.run(command, shown)

    def save(self, title, code):
        name = title.removesuffix(" (continued)")
        with (self.folder / name).open("w" if name == title else "a", encoding="utf-8") as file:
            file.write(code)

    def run(self, command, shown):
        terminal = self.type(ID.sub(lambda found: self.ids[found[0]], command))
        printed = ""
        for question in filter(None, map(QUESTION.fullmatch, shown)):
            terminal.expect_exact(question[1])
            printed += terminal.before + terminal.after
            terminal.sendline(question[2])
        if shown and "kill -9" in shown[-1]:  # it stays running, for the next command to kill
            terminal.expect(r"kill -9 \d+\r")
            printed += terminal.before + terminal.after
            printed = re.sub(r"→ .*\n", "", printed)  # the progress line races with the tool's own print
        else:
            printed += terminal.read()
        self.compare(shown, printed.splitlines())
        if command.startswith("kill"):
            victim = self.terminals[-2]
            victim.read()
            victim.wait()

    def type(self, command):
        terminal = pexpect.spawn(
            "bash", ["-c", command], cwd=self.folder, env=self.env, encoding="utf-8", dimensions=(40, 200)
        )
        terminal.timeout = PATIENCE
        self.terminals.append(terminal)
        return terminal

    def compare(self, shown, printed):
        shown, printed = (TOKEN_COUNTS.sub("tokens", "\n".join(lines)) for lines in (shown, printed))
        for example, real in zip(ID.findall(shown), ID.findall(printed), strict=False):
            self.ids.setdefault(example, real)
        assert printed == ID.sub(lambda found: self.ids.get(found[0], found[0]), shown)


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    yield reader
    for terminal in reader.terminals:
        terminal.close(force=True)


def test_every_command_prints_what_the_tutorial_shows(reader):
    reader.follow(TUTORIAL)

    assert [terminal.signalstatus for terminal in reader.terminals].count(signal.SIGKILL) == 1
    payments = re.findall(r"order (\d): ([+-]\d+)", (reader.folder / "ledger.txt").read_text())
    assert payments == [("7", "+500"), ("8", "+300"), ("8", "-300"), ("9", "+200"), ("9", "-200")]


def test_naming_a_model_sends_the_run_to_its_provider(reader):
    reader.follow(TUTORIAL.partition("```console")[0])
    with ModelServer() as server:
        server.script = [call("get_order", order_id="7"), "You bought a kettle."]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        reader.env.update(MODEL="openai-chat:test", OPENAI_BASE_URL=server.url, OPENAI_API_KEY="your-key")
        printed = reader.type(re.search(r"^backstay run .*", TUTORIAL, re.MULTILINE)[0]).read()
        server.shutdown()

    assert "You bought a kettle." in printed
    assert server.said("tool") == ["Order 7 is a kettle."]
    assert set(server.keys) == {"Bearer your-key"}
