"""A write that raises has an unknown outcome, unless something proves that it never acted."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import http.server
import itertools
import socket
import sqlite3
import subprocess
import threading
import urllib.request

import aiohttp
import httpx
import pytest
import requests

from backstay import Happened, ToolError, tool
from backstay.testing import call
from tests.engine.stage import PICTURE, Hold, outcomes, results, scripted
from tests.waiting import until


class Bank(http.server.BaseHTTPRequestHandler):
    """Takes every payment, and then answers as the path says."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        how = self.path.strip("/")
        self.server.paid.append(how)
        if how == "drop":
            self.close_connection = True
            return
        self.send_response(int(how))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def bank():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bank) as server:
        server.paid, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed():
    """The address of a port that is ours, and where nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


async def post_by_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session, session.post(url) as response:
        await response.read()


async def post_by_async_httpx(url):
    async with httpx.AsyncClient(verify=False) as client:
        (await client.post(url)).raise_for_status()


async def post_in_a_task_group(url):
    async with asyncio.TaskGroup() as group:
        group.create_task(post_by_aiohttp(url))


CLIENTS = {
    "requests": lambda url: requests.post(url).raise_for_status(),
    "httpx": lambda url: httpx.post(url, verify=False).raise_for_status(),
    "urllib": lambda url: urllib.request.urlopen(url, b"").close(),
    "aiohttp": post_by_aiohttp,
    "async httpx": post_by_async_httpx,
    "task group": post_in_a_task_group,
    "own loop": lambda url: asyncio.run(post_by_aiohttp(url)),
    "to_thread": lambda url: asyncio.to_thread(lambda: requests.post(url).raise_for_status()),
}


def paying(work, **settings):
    return tool(name="pay", description="Pay.", **settings)(lambda: work())


def twice(rt, pay):
    """Run a model that asks for the same call again, whatever it is told."""
    return rt.run(scripted(call(pay), call(pay), "Done", tools=[pay]), "Go")


def once(rt, pay):
    (result,) = results(rt, rt.run(scripted(call(pay), "Done", tools=[pay]), "Go"))
    return result


def raising(error):
    def work():
        raise error

    return work


@pytest.mark.parametrize("how", ["drop", "502"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_payment_whose_reply_is_lost_is_not_made_again_unasked(rt, bank, client, how):
    run = twice(rt, paying(lambda: CLIENTS[client](f"{bank.url}/{how}")))
    assert (bank.paid, outcomes(rt, run)) == ([how], ["interrupted"])
    assert [each.kind for each in run.approvals] == ["repeat"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_refused_connection_fails_and_may_be_tried_again(rt, closed, client, host):
    run = twice(rt, paying(lambda: CLIENTS[client](closed.replace("127.0.0.1", host))))
    assert (run.status, outcomes(rt, run)) == ("completed", ["failed", "failed"])


@pytest.mark.parametrize("client", CLIENTS)
def test_a_failed_name_lookup_fails(rt, monkeypatch, client):
    lookup = socket.getaddrinfo
    # With this flag the real resolver fails without asking any server.
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: lookup(host, 80, flags=socket.AI_NUMERICHOST))
    assert once(rt, paying(lambda: CLIENTS[client]("http://bank.invalid/"))).outcome == "failed"


@pytest.mark.parametrize("first", ["request", "pool", "lost reply", "thread", "file", "open file", "process", "rows"])
def test_a_refused_connection_proves_nothing_about_what_came_before(rt, bank, closed, tmp_path, first):
    def lose_a_reply():
        with contextlib.suppress(httpx.TransportError):
            client.post(f"{bank.url}/drop")

    with contextlib.ExitStack() as stack:
        client = stack.enter_context(httpx.Client(verify=False))
        client.post(f"{bank.url}/200")
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        ledger = stack.enter_context((tmp_path / "ledger").open("w"))
        db = stack.enter_context(contextlib.closing(sqlite3.connect(tmp_path / "shop.db", check_same_thread=False)))
        act = {
            "request": lambda: requests.post(f"{bank.url}/200"),
            "pool": lambda: client.post(f"{bank.url}/200"),
            "lost reply": lose_a_reply,
            "thread": lambda: pool.submit(client.post, f"{bank.url}/200").result(),
            "file": lambda: (tmp_path / "receipt").write_text("paid"),
            "open file": lambda: print("paid", file=ledger, flush=True),
            "process": lambda: subprocess.run(["true"]),
            "rows": lambda: db.executescript("CREATE TABLE paid (id)"),
        }[first]
        assert once(rt, paying(lambda: (act(), requests.post(closed)))).outcome == "interrupted"


def test_a_refused_connection_proves_nothing_while_another_task_goes_on(rt, closed):
    release = asyncio.Event()

    async def work():
        await asyncio.gather(release.wait(), post_by_aiohttp(closed))

    assert once(rt, paying(work)).outcome == "interrupted"


def test_a_refused_connection_proves_nothing_when_it_comes_while_another_error_is_handled(rt, closed):
    def work():
        try:
            raise EOFError
        except EOFError:
            requests.post(closed)

    assert once(rt, paying(work)).outcome == "interrupted"


@pytest.mark.parametrize("effect", ["write", "idempotent"])
@pytest.mark.parametrize("error", [KeyError("id"), SystemExit(2), ConnectionRefusedError(111, "No")], ids=repr)
def test_no_class_of_exception_is_proof_and_the_model_reads_the_error(rt, effect, error):
    result = once(rt, paying(raising(error), effect=effect))
    assert result.outcome == "interrupted"
    assert f"{type(error).__name__}: {error}" in result.text


def test_a_corrected_call_needs_no_approval(rt):
    @tool
    def pay(cents: str):
        """Pay."""
        return int(cents)

    run = rt.run(scripted(call(pay, cents="five"), call(pay, cents="5"), "Done", tools=[pay]), "Go")
    assert (run.status, outcomes(rt, run)) == ("completed", ["interrupted", "ok"])


@pytest.mark.parametrize(("other", "outcome"), [(ToolError("No."), "failed"), (KeyError("id"), "interrupted")])
def test_a_group_fails_only_if_all_its_members_would(rt, other, outcome):
    result = once(rt, paying(raising(ExceptionGroup("", [ToolError("No such order."), other]))))
    assert result.outcome == outcome
    assert "No such order." in result.text


@pytest.mark.parametrize(
    ("how", "answer", "outcome", "text"),
    [
        ("drop", Happened("Receipt 9"), "ok", "Receipt 9"),
        ("drop", True, "ok", "took effect"),
        ("drop", None, "interrupted", "ConnectionError"),
        ("500", False, "failed", "500 Server Error"),
        ("drop", False, "interrupted", "may still arrive"),
        ("504", False, "interrupted", "may still arrive"),
    ],
)
def test_a_write_that_raised_is_reconciled_at_once(rt, bank, how, answer, outcome, text):
    pay = paying(lambda: CLIENTS["requests"](f"{bank.url}/{how}"))
    pay.reconcile(lambda: answer)
    result = once(rt, pay)
    assert (result.outcome, bank.paid) == (outcome, [how])
    assert text in result.text


def test_a_reconcile_function_cannot_rule_out_a_request_that_timed_out(rt):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        pay = paying(lambda: requests.post(url, timeout=(30, 0.01)))
        pay.reconcile(lambda: False)
        assert [each.kind for each in twice(rt, pay).approvals] == ["repeat"]


def test_a_cancel_during_the_reconciliation_leaves_the_call_interrupted(rt):
    hold, pay = Hold(), paying(raising(KeyError("id")))
    pay.reconcile(hold.tool.function.call)
    run = rt.start(scripted(call(pay), tools=[pay]), "Go")
    hold.entered()
    assert [each.tool for each in rt.cancel(run).interrupted] == ["pay"]


def test_a_person_can_be_asked_whether_a_write_that_raised_happened(rt):
    run = twice(rt, paying(raising(KeyError("id")), on_interrupt="ask"))
    assert [each.kind for each in run.approvals] == ["interrupted"]


@pytest.mark.parametrize(("error", "status"), [(KeyError("id"), "waiting"), (ToolError("No."), "completed")])
def test_a_write_that_raises_after_its_timeout_stays_in_doubt(rt, error, status):
    release = threading.Event()

    def work():
        release.wait(30)
        raise error

    pay = paying(work, timeout=0.05)
    agent = scripted(call(pay), "Done", call(pay), "Done", tools=[pay])
    first = rt.run(agent, "Go")
    release.set()
    until(lambda: not rt._async._opener._engine.tasks.tool_writes)
    with contextlib.suppress(TimeoutError):
        until(lambda: rt.get(first).interrupted[0].late_outcome, patience=30 if status == "completed" else 0)
    assert rt.run(agent, "Again", thread=first.thread).status == status


def rows(count):
    return (100 // each for each in range(count, -1, -1))


async def pages(*, broken):
    yield "one"
    if broken:
        raise ZeroDivisionError


@dataclasses.dataclass
class Report:
    rows: object


class QuerySet:
    def __iter__(self):
        return rows(2)


BROKEN = {
    "generator": lambda: rows(2),
    "map": lambda: map(divmod, [1], [0]),
    "in a dict": lambda: {"rows": rows(2)},
    "in a dataclass": lambda: Report(rows(2)),
    "query set": lambda: [QuerySet()],
    "async generator": lambda: pages(broken=True),
}


@pytest.mark.parametrize(("effect", "outcome"), [("read", "failed"), ("write", "interrupted")])
@pytest.mark.parametrize("lazy", BROKEN)
def test_what_a_lazy_result_raises_is_raised_by_its_tool(rt, lazy, effect, outcome):
    result = once(rt, paying(BROKEN[lazy], effect=effect))
    assert result.outcome == outcome
    assert "ZeroDivisionError" in result.text


@pytest.mark.parametrize(
    ("make", "outcome", "text"),
    [
        (lambda: pages(broken=False), "ok", '["one"]'),
        (lambda: iter("ab"), "ok", '["a","b"]'),
        (object, "ok", "<object object>"),
        (lambda: {"pages": pages(broken=False)}, "failed", "never ran"),
        (itertools.count, "failed", "more than 1,000,000 items"),
    ],
)
def test_a_result_is_its_items_and_never_an_address(rt, make, outcome, text):
    result = once(rt, paying(make, effect="read"))
    assert result.outcome == outcome
    assert text in result.text


def test_an_image_inside_a_result_is_shown_after_it(rt):
    text, image = once(rt, paying(lambda: {"chart": Report(PICTURE)})).parts
    assert (text.text, image) == ('{"chart":{"rows":"[attachment 1]"}}', PICTURE)
