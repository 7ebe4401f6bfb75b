"""A support agent over a shop's database, mounted in the shop's own FastAPI app.

    python examples/support.py               # a refund is asked for, approved and undone, over HTTP
    python examples/support.py --serve 8000  # the same app, until Ctrl-C

It needs the extras `server` and `sql`. With no `--model` a script plays the model, so no key is needed.
"""

import argparse
import contextlib
import json
import secrets
import socket
import threading
from pathlib import Path
from urllib.request import ProxyHandler, build_opener
from urllib.request import Request as HttpRequest

import sqlalchemy as sa
import uvicorn
from fastapi import FastAPI, HTTPException, Request

from backstay import Agent, AsyncRuntime, Budget, Caller
from backstay.server import create_app
from backstay.sql import Database, Table
from backstay.testing import ScriptedModel, call

ORDER_7 = [{"column": "id", "value": 7}]
SCRIPT = [
    call("db_query", table="orders", where=ORDER_7),
    call("db_update", table="orders", where=ORDER_7, set=[{"column": "status", "value": "refunded"}]),
    lambda request: "Order 7 is refunded." if request.messages[-1].outcome == "ok" else "I could not refund order 7.",
]

# These stand in for the shop's own sign-in.
ANN, STAFF = secrets.token_urlsafe(), secrets.token_urlsafe()
SESSIONS = {ANN: Caller("ann", roles=["member"]), STAFF: Caller("staff", roles=["admin"])}


def signed_in(request: Request) -> Caller | None:
    return SESSIONS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def shop(folder: Path, model) -> FastAPI:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(folder / "shop.db")))
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer, item, status, card)")
        db.exec_driver_sql("INSERT OR IGNORE INTO orders VALUES (7, 'ann', 'lamp', 'paid', '4242')")
        db.exec_driver_sql("INSERT OR IGNORE INTO orders VALUES (8, 'bob', 'desk', 'paid', '5555')")

    # The model sees only the caller's orders, never a card, and changes a status only with a person's approval.
    orders = Table(
        "orders",
        hide=["card"],
        write=["status"],
        allow=["query", "update"],
        where=lambda ctx: {"customer": ctx.caller.id},
    )
    support = Agent(
        "support",
        model=model,
        instructions="You help a shop's customers. To refund an order, look it up, then set its status to 'refunded'.",
        tools=[Database(engine, [orders], approval=True)],
        budget=Budget(steps=10, tokens=200_000),
    )
    rt = AsyncRuntime(folder / "agents.db", agents=[support])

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
        with engine.connect() as db:
            rows = db.execute(sa.text("SELECT id, item, status FROM orders WHERE customer = :who"), {"who": caller.id})
            return [row._asdict() for row in rows]

    return app


def walk_through(url: str) -> None:
    """What the shop's pages would send."""

    def send(who, path, body=None):
        headers = {"authorization": f"Bearer {who}", "content-type": "application/json", "x-backstay-csrf": "1"}
        request = HttpRequest(url + path, None if body is None else json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.load(response)

    print("Before:", send(ANN, "/orders"))
    run = send(ANN, "/agents/v1/runs", {"agent": "support", "prompt": "My lamp came broken. Please refund order 7."})
    while run["status"] in ("queued", "running", "waiting"):
        for approval in run["approvals"]:
            print(f"Staff approve {approval['tool']}:\n{approval['preview']}")
            send(STAFF, f"/agents/v1/approvals/{approval['id']}/approve", {})
        run = send(ANN, f"/agents/v1/runs/{run['id']}?wait=30")
    if run["status"] != "completed":
        raise SystemExit(run["message"])
    print("Agent:", run["output"])
    print("After:", send(ANN, "/orders"))
    send(STAFF, f"/agents/v1/runs/{run['id']}/undo", {})
    print("Undone:", send(ANN, "/orders"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="such as anthropic:claude-sonnet-5-5")
    parser.add_argument("--folder", type=Path, default=Path("example-support"), help="where the databases go")
    parser.add_argument("--serve", type=int, metavar="PORT")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    app = shop(given.folder, given.model or ScriptedModel(SCRIPT))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    listening = socket.create_server(("127.0.0.1", given.serve or 0))
    url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    if given.serve is not None:
        print(json.dumps({"url": url, "api": f"{url}/agents/v1", "tokens": {"ann": ANN, "staff": STAFF}}), flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listening])
        return
    serving = threading.Thread(target=server.run, args=([listening],))
    serving.start()
    try:
        walk_through(url)
    finally:
        server.should_exit = True
        serving.join()


if __name__ == "__main__":
    main()
