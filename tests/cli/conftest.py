"""A project folder, a scripted model behind real HTTP, and three ways to type a command."""

import functools
import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pexpect
import pytest
import typer

from backstay.cli.program import program
from backstay.sandbox import probe_bubblewrap
from tests.components import missing
from tests.models.server import chunk, sse

BACKSTAY = [sys.executable, "-m", "backstay"]
SHOP = Path(__file__).with_name("shop_app.py")


def call(tool, **arguments):
    return {"name": tool, "arguments": json.dumps(arguments)}


@dataclass
class Stall:
    """Stream this text, and then nothing until the server's `go_on` is set."""

    text: str


class ModelServer(ThreadingHTTPServer):
    """Speaks Chat Completions. The line of the script is chosen by how many replies the conversation has."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests, self.keys, self.go_on = ["Hello."], [], [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.options = ["--model", "openai-chat:test", "--base-url", self.url, "--price", "1,2"]

    def said(self, role):
        return [each["content"] for each in self.requests[-1]["messages"] if each["role"] == role]

    def handle_error(self, *_):
        """A client that was interrupted hangs up."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.keys.append(self.headers.get("Authorization"))
        place = sum(message["role"] == "assistant" for message in body["messages"])
        line = self.server.script[min(place, len(self.server.script) - 1)]
        line = line(body) if callable(line) else line
        self.send_response(line if isinstance(line, int) else 200)
        self.end_headers()
        if isinstance(line, int):
            self.wfile.write(b'{"error": {"message": "refused"}}')
            return
        if isinstance(line, Stall):
            self.wfile.write(sse(chunk(content=line.text)).encode())
            self.server.go_on.wait()
            line = "the end."
        calls = [{"index": 0, "id": f"call{place}", "type": "function", "function": line}]
        reply = chunk("stop", content=line) if isinstance(line, str) else chunk("tool_calls", tool_calls=calls)
        usage = {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
        self.wfile.write(sse(reply, usage, "[DONE]").encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model(monkeypatch):
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "pyproject.toml").touch()
    (folder / "shop.py").write_text(SHOP.read_text())
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))  # or the developer's own skills would be found
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    return folder


@pytest.fixture
def wall():
    if not (probe := probe_bubblewrap()):
        missing(probe.reason)


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def id(self, kind):
        return re.search(rf"{kind}_[0-9a-f]{{16}}", self.out + self.err)[0]


@functools.cache
def built(*first):
    return typer.main.get_command(program(*first))


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Runs a command in this process, which saves starting Python. The app is imported afresh each time."""

    def run(*words, piped=b""):
        words, loaded = [str(word) for word in words], set(sys.modules)
        (tmp_path / "stdin").write_bytes(piped)
        with monkeypatch.context() as patch, (tmp_path / "stdin").open() as stdin, pytest.raises(SystemExit) as end:
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(sys, "path", list(sys.path))
            built(*words[:1])(words, prog_name="backstay")
        for name in set(sys.modules) - loaded:
            if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        done = Done(end.value.code, *capfd.readouterr())
        assert "Traceback" not in done.err and "BACKSTAY_DEBUG" not in done.err
        return done

    return run


def process(*words, command=BACKSTAY):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen([*command, *words], text=True, **pipes)


@pytest.fixture
def terminal():
    """Runs a command in a real pseudo-terminal."""
    started = []

    def spawn(*words, command=BACKSTAY):
        env = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        child = pexpect.spawn(command[0], [*command[1:], *words], env=env, encoding="utf-8", dimensions=(40, 200))
        child.timeout, child.delaybeforesend = 120, None
        started.append(child)
        return child

    yield spawn
    for child in started:
        child.close(force=True)


def ended(child):
    child.expect(pexpect.EOF)
    return child.wait()


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []
