"""Fetching pages. Only this module's own servers, on the loopback, are ever contacted."""

import contextlib
import gzip
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import pytest

from backstay import ToolError
from backstay.cli.terminal_agent import fetch as module
from backstay.cli.terminal_agent.fetch import fetch, fetch_private, is_public
from tests.cli.conftest import call

HTML = "<meta charset=latin-1><script>x()</script><h1>Café crème</h1><p>See <a href='b'>a_b</a></p>".encode("latin-1")


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        status, headers, body = self.server.pages[self.path]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with contextlib.ExitStack() as stack:

        def start(host="127.0.0.1", port=0):
            server = stack.enter_context(ThreadingHTTPServer((host, port), Site))
            server.seen, server.pages = [], {"/": (200, {"Content-Type": "text/html"}, HTML)}
            server.url = f"http://{host}:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def public(site, monkeypatch):
    """A loopback server that stands in for a public one."""
    monkeypatch.setattr(module, "is_public", lambda address: address == "127.0.0.2")
    return site("127.0.0.2")


def test_a_page_is_fetched_only_after_approval_and_comes_as_text(cli, model, public):
    model.script = [call("fetch", url=public.url), "Done."]
    waiting = cli("run", *model.options, "go")
    assert (waiting.code, public.seen) == (3, [])
    cli("approve", waiting.id("approval"))
    assert model.said("tool") == [f"[{public.url}: status 200]\n# Café crème\n\nSee [a_b]({public.url}/b)"]


async def test_a_private_address_needs_its_own_tool_and_that_covers_one_server(site):
    asked, other = site(), site()
    asked.pages["/away"] = (302, {"Location": other.url}, b"")
    asked.pages["/home"] = (302, {"Location": "/"}, b"")
    for url in (asked.url, f"http://localhost:{asked.server_port}"):
        with pytest.raises(ToolError, match="private address"):
            await fetch(url)
    assert asked.seen == [] and fetch_private.approval is True
    assert "Café" in await fetch_private(asked.url + "/home")
    with pytest.raises(ToolError, match="private address"):
        await fetch_private(asked.url + "/away")
    assert other.seen == []


async def test_neither_a_redirect_nor_a_name_that_resolves_anew_reaches_a_private_address(site, public, monkeypatch):
    private = site(port=public.server_port)
    public.pages["/away"] = (302, {"Location": private.url}, b"")
    public.pages["/again"] = (302, {"Location": "/"}, b"")
    answers = iter(["127.0.0.2", "127.0.0.1"])
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", aiohttp.ThreadedResolver)
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, port, *__: [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (next(answers), port))]
    )
    for url in (public.url + "/away", f"http://shifting.test:{public.server_port}/again"):
        with pytest.raises(ToolError, match=r"private address 127\.0\.0\.1"):
            await fetch(url)
    assert (public.seen, private.seen) == (["/away", "/again"], [])


async def test_limits(public):
    public.pages |= {
        "/bomb": (200, {"Content-Type": "text/plain", "Content-Encoding": "gzip"}, gzip.compress(b"a" * 2**24)),
        "/loop": (302, {"Location": "/loop"}, b""),
        "/file": (302, {"Location": "file:///made-up"}, b""),
        "/image": (200, {"Content-Type": "image/png"}, b"\x89PNG"),
        "/deep": (200, {"Content-Type": "text/html"}, b"<div>" * 2000 + b"bottom"),
    }
    assert (await fetch(public.url + "/bomb")).endswith("2,097,152 characters; go on with offset=40000]")
    assert (await fetch(public.url + "/deep")).endswith("bottom")
    for path, problem in {"/loop": "more than 5 times", "/file": "not an http", "/image": "not text"}.items():
        with pytest.raises(ToolError, match=problem):
            await fetch(public.url + path)


def test_addresses_are_classified():
    private = (
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 240.0.0.1 ::1 :: "
        "fe80::1%lo fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::10.0.0.1"
    )
    assert [each for each in private.split() if is_public(each)] == []
    assert all(map(is_public, ["11.0.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"]))
