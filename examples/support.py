"""A shop's support desk, mounted in the shop's own FastAPI app. Triage hands a customer to billing or to shipping.

    python examples/support.py               # plays one conversation over HTTP
    python examples/support.py --undo        # takes its refund back
    python examples/support.py --serve 8000  # the same app, until Ctrl-C

A manager approves a refund while the customer keeps talking, a carrier's webhook settles a claim, and a reminder comes
later. Kill it at any time, and run the same command again.

It needs the extras `server` and `sql`. With no `--model` a script plays the model, so no key is needed.
"""

import argparse
import contextlib
import hmac
import json
import secrets
import socket
import sqlite3
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Annotated
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener
from urllib.request import Request as HttpRequest

import sqlalchemy as sa
import uvicorn
from fastapi import FastAPI, Header, HTTPException, Request
from pydantic import BaseModel

from backstay import (
    Agent,
    AsyncRuntime,
    Budget,
    Caller,
    Deferred,
    Happened,
    ToolContext,
    ToolError,
    sleep,
    tool,
)
from backstay.server import create_app
from backstay.sql import Database, Table
from backstay.testing import ScriptedModel, call

# These stand in for the shop's own sign-in, and for the secret that it shares with the carrier.
ANN, MANAGER, CARRIER = (secrets.token_urlsafe() for _ in range(3))
SESSIONS = {ANN: Caller("ann", roles=["member"]), MANAGER: Caller("manager", roles=["admin"])}

REFUND = "My lamp came broken. Please refund order 7."
NEWS = "Any news?"
LOST = "The rug of order 9 never arrived."
REMIND = "Remind me in a second to send the lamp back."


class Verdict(BaseModel):
    paid: bool


class Carrier:
    """Stands in for the carrier's API."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def open_claim(self, order: int, reference: str) -> str:
        self._execute("INSERT INTO claims VALUES (?, ?)", order, reference)
        return self.claims()[reference]

    def claims(self) -> dict[str, str]:
        """Return the id of each claim, by the shop's reference."""
        return dict(self._execute("SELECT reference, 'claim-' || rowid FROM claims"))

    def _execute(self, statement: str, *values: object) -> list:
        with contextlib.closing(sqlite3.connect(self._path)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS claims (order_id, reference)")
            return db.execute(statement, values).fetchall()


def orders_of(engine: sa.Engine, caller: Caller) -> list[dict]:
    with engine.connect() as db:
        rows = db.execute(sa.text("SELECT id, item, status FROM orders WHERE customer = :who"), {"who": caller.id})
        return [row._asdict() for row in rows]


def desk(model, engine: sa.Engine, carrier: Carrier) -> Agent:
    """Return the triage agent, through which the others are reached."""

    def waiting_for(claim: str) -> Deferred[Verdict]:
        return Deferred(key=claim, note="Filed. The carrier answers within days.", timeout=timedelta(days=5))

    @tool
    def file_claim(ctx: ToolContext, order: int) -> Deferred[Verdict]:
        """File a claim with the carrier for a lost parcel."""
        if order not in [each["id"] for each in orders_of(engine, ctx.caller)]:
            raise ToolError(f"The customer has no order {order}.")
        return waiting_for(carrier.open_claim(order, reference=ctx.idempotency_key))

    @file_claim.reconcile
    def find_claim(ctx: ToolContext) -> Happened | bool:
        claim = carrier.claims().get(ctx.idempotency_key)
        return Happened(waiting_for(claim)) if claim else False

    # The model sees only the caller's orders, never a card, and changes a status only with a person's approval.
    orders = Table(
        "orders",
        hide=["card"],
        write=["status"],
        allow=["query", "update"],
        where=lambda ctx: {"customer": ctx.caller.id},
    )
    billing = Agent(
        "billing",
        model=model,
        description="Refunds orders.",
        instructions="To refund an order, set its status to 'refunded'. For a reminder, sleep and then give it.",
        tools=[Database(engine, [orders], approval=True), sleep],
        handoffs=["shipping"],
    )
    shipping = Agent(
        "shipping",
        model=model,
        description="Deals with lost parcels.",
        instructions="File a claim for a lost parcel. For a reminder, sleep and then give it.",
        tools=[file_claim, sleep],
        handoffs=["billing"],
    )
    return Agent(
        "triage",
        model=model,
        instructions="You greet a shop's customers, and hand each to the colleague who can help.",
        handoffs=[billing, shipping],
        budget=Budget(steps=10, tokens=200_000),
    )


def signed_in(request: Request) -> Caller | None:
    return SESSIONS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def shop(folder: Path, model) -> FastAPI:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(folder / "shop.db")))
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer, item, status, card)")
        db.exec_driver_sql("INSERT OR IGNORE INTO orders VALUES (7, 'ann', 'lamp', 'paid', '4242')")
        db.exec_driver_sql("INSERT OR IGNORE INTO orders VALUES (8, 'bob', 'desk', 'paid', '5555')")
        db.exec_driver_sql("INSERT OR IGNORE INTO orders VALUES (9, 'ann', 'rug', 'paid', '4242')")
    rt = AsyncRuntime(folder / "agents.db", agents=[desk(model, engine, Carrier(folder / "carrier.db"))])

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with rt:  # runs that a restart cut off go on from here
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/agents", create_app(rt, authenticate=signed_in))

    @app.get("/orders")
    def my_orders(request: Request):
        if (caller := signed_in(request)) is None:
            raise HTTPException(401)
        return orders_of(engine, caller)

    @app.post("/carrier/claim-{number}")
    async def carrier_webhook(number: int, verdict: Verdict, authorization: Annotated[str, Header()] = ""):
        if not hmac.compare_digest(authorization.encode(), f"Bearer {CARRIER}".encode()):
            raise HTTPException(401)
        return await rt.resolve(f"claim-{number}", verdict)

    return app


def scripted(request):
    """Play the models, for the four messages of `Conversation.play`."""
    last = request.messages[-1]
    asked = next((each.text for each in reversed(request.messages) if each.text in (REFUND, NEWS, LOST, REMIND)), "")
    ended = [each.text for each in request.messages if getattr(each, "result_of", None)]
    if last.text == NEWS:
        return "It has been decided." if ended else "A manager is looking at your refund."
    if not asked:
        return "I am only a script. Start me with --model to talk freely."
    if asked == REMIND:
        return call(sleep, seconds=1) if last.text == REMIND else "This is your reminder to send the lamp back."
    wanted = "shipping" if asked == LOST else "billing"
    if request.agent != wanted:
        return call(f"transfer_to_{wanted}")
    is_new = last.text == asked or getattr(last, "tool", "").startswith("transfer_to_")
    if asked == LOST and is_new:
        return call("file_claim", order=9)
    if asked == LOST:
        return "The carrier has paid for your rug." if "true" in last.text else "The carrier has not paid."
    if is_new:
        change = {"where": [{"column": "id", "value": 7}], "set": [{"column": "status", "value": "refunded"}]}
        return call("db_update", table="orders", **change)
    is_done = getattr(last, "outcome", "") == "ok" or any("outcome is 'ok'" in each for each in ended)
    return "Order 7 is refunded." if is_done else "I could not refund order 7."


class Conversation:
    """Sends what the shop's pages and the carrier would. Each message has its own run id, so none is sent twice."""

    def __init__(self, url: str) -> None:
        self._url = url

    def play(self) -> None:
        refund = self._say("refund", REFUND)
        self._hear(self._say("news", NEWS))
        self._hear(refund)
        self._hear(self._say("lost", LOST))
        self._hear(self._say("remind", REMIND))
        print("Orders:", self._send(ANN, "/orders"))

    def undo(self) -> None:
        self._send(MANAGER, "/agents/v1/runs/refund/undo", {})
        print("Orders:", self._send(ANN, "/orders"))

    def _say(self, id: str, text: str) -> dict:
        print("Ann:", text)
        message = {"agent": "triage", "prompt": text, "thread": "ann", "run_id": id, "if_busy": "overtake"}
        return self._settled(self._send(ANN, "/agents/v1/runs", message))

    def _hear(self, run: dict) -> None:
        """Play whoever the run waits for, until it has answered."""
        while (run := self._settled(run))["status"] == "waiting":
            wait = run["waits"][0]
            if wait["kind"] == "result":
                print(
                    f"  The carrier pays {wait['key']}:", self._send(CARRIER, f"/carrier/{wait['key']}", {"paid": True})
                )
            elif wait["kind"] == "time":
                time.sleep(0.1)
            else:
                print(f"  The manager approves:\n{run['approvals'][0]['preview']}")
                self._send(MANAGER, f"/agents/v1/approvals/{wait['approval']}/approve", {})
        if run["status"] != "completed":
            raise SystemExit(run["message"])
        print(f"{run['last_agent'].title()}:", run["output"])

    def _settled(self, run: dict) -> dict:
        """Return the run once it has ended or waits."""
        while (run := self._send(ANN, f"/agents/v1/runs/{run['id']}?wait=30"))["status"] in ("queued", "running"):
            pass
        return run

    def _send(self, who: str, path: str, body: dict | None = None):
        headers = {"authorization": f"Bearer {who}", "content-type": "application/json", "x-backstay-csrf": "1"}
        request = HttpRequest(self._url + path, None if body is None else json.dumps(body).encode(), headers)
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                return json.load(response)
        except HTTPError as error:
            raise SystemExit(f"{path}: {error.read().decode()}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="such as anthropic:claude-sonnet-5-5")
    parser.add_argument("--folder", type=Path, default=Path("example-support"), help="where the databases go")
    parser.add_argument("--undo", action="store_true", help="take back the refund")
    parser.add_argument("--serve", type=int, metavar="PORT")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    app = shop(given.folder, given.model or ScriptedModel(scripted))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    listening = socket.create_server(("127.0.0.1", given.serve or 0))
    url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    if given.serve is not None:
        tokens = {"ann": ANN, "manager": MANAGER, "carrier": CARRIER}
        print(json.dumps({"url": url, "api": f"{url}/agents/v1", "tokens": tokens}), flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listening])
        return
    serving = threading.Thread(target=server.run, args=([listening],))
    serving.start()
    try:
        if given.undo:
            Conversation(url).undo()
        else:
            Conversation(url).play()
    finally:
        server.should_exit = True
        serving.join()


if __name__ == "__main__":
    main()
