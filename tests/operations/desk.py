"""An agent that does what its prompt's first word says, and a way to read a store as an intruder would."""

import contextlib
import sqlite3
import subprocess
import zlib
from datetime import timedelta
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from backstay import Agent, Deferred, Price, ToolError, tool
from backstay.journal import codec
from backstay.memory import Memory
from backstay.sandbox import Sandbox, file_tools, local
from backstay.testing import ScriptedModel, call
from tests.postgres import programs

SECRET = "sk-ant-api03-" + "Zq7" * 20


@tool(approval=True)
def refund(text: str) -> str:
    """Refund an order."""
    return "Refunded."


@tool(effect="read")
def claim(text: str) -> Deferred[str]:
    """Wait for the carrier."""
    return Deferred(key=text, timeout=timedelta(days=5))


def _query_warehouse():
    raise RuntimeError(f"the warehouse refused {SECRET}")


@tool(effect="read")
def stock(text: str) -> str:
    """Look up the stock."""
    return _query_warehouse()


@tool
def ship(text: str) -> str:
    """Ship an order."""
    raise ConnectionResetError("no reply")


@tool
def decline(text: str) -> str:
    """Fail on purpose."""
    raise ToolError("No such order.")


def _reply(request):
    if request.messages[-1].role != "user":
        return "Done."
    word, _, text = request.messages[-1].text.partition(" ")
    if word == "write":
        return call("write_file", path="note.txt", content=text)
    if word == "remember":
        return call("remember", text=text)
    if word == "delegate":
        return call("helper", task=text)
    return call(word, text=text) if word in ("refund", "claim", "stock", "ship", "decline") else "Hello."


helper = Agent("helper", model=ScriptedModel(_reply), tools=[stock, ship], description="Helps.")
desk = Agent(
    "desk",
    model=ScriptedModel(_reply, price=Price(input=1, output=2)),
    tools=[refund, claim, stock, ship, decline, helper],
)
keeper = Agent("keeper", model=ScriptedModel(_reply), memory=Memory(), tools=file_tools)
librarian = Agent("librarian", model=ScriptedModel(_reply), memory=Memory(per=["agent"]))


def sandboxes(folder):
    def provide(run):
        Path(folder, run.root_thread).mkdir(parents=True, exist_ok=True)
        return local(Path(folder, run.root_thread))

    return {Sandbox: provide}


def stored_bytes(store, postgres_server=None):
    """Every byte of the store's files, or of its dump, and then all that is compressed in it, inflated."""
    if isinstance(store, Path):
        files = [each for each in store.parent.rglob("*") if store.name in str(each) and each.is_file()]
        # Another process reads them, since closing a file here would drop SQLite's locks on it.
        found = [subprocess.run(["cat", *files], capture_output=True, check=True).stdout]
        for path in (each for each in files if each.suffix == ".db"):
            with contextlib.closing(sqlite3.connect(path)) as db:
                tables = db.execute("SELECT name FROM pragma_table_list WHERE schema = 'main' AND type = 'table'")
                found += _inflated(row for (name,) in list(tables) for row in db.execute(f"SELECT * FROM {name}"))
        return b"\n".join(found)
    (schema,) = parse_qs(urlsplit(store).query)["schema"]
    dump = [programs() / "pg_dump", "--data-only", "--schema", schema, postgres_server.url()]
    text = subprocess.run(dump, capture_output=True, check=True).stdout
    cells = [bytes.fromhex(cell[3:].decode()) for cell in text.split() if cell.startswith(rb"\\x")]
    return b"\n".join([text, *cells, *_inflated([cells])])


def _inflated(rows):
    for value in (value for row in rows for value in row if isinstance(value, bytes)):
        with contextlib.suppress(zlib.error):
            yield codec.unpacked(value)
