"""Imports a supplier's price list: one agent splits it, others describe each product, and a person reviews the rows.

    python examples/pipeline.py                 # runs until the review
    python examples/pipeline.py --answer yes    # writes the rows to catalogue.db
    python examples/pipeline.py --undo          # takes them out again

Kill it at any time, and run the same command again. With no `--model` a script plays the models, so no key is needed.
"""

import argparse
import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from backstay import Agent, BackstayError, Budget, Flow, Happened, Runtime, ToolContext, Use, Workflow, tool, workflow
from backstay.testing import ScriptedModel

PRICE_LIST = "oak table, 420\nlinen napkins, 18\ncopper pan, 95\npine shelf, 60\nwool blanket, 85\nsteel whisk, 9\n"
DEPARTMENTS = {"table": "furniture", "shelf": "furniture", "napkins": "textiles", "blanket": "textiles"}


class Product(BaseModel):
    name: str
    price: float
    department: Literal["furniture", "textiles", "kitchen", "other"]


@tool
def write_rows(ctx: ToolContext, db: Use[sqlite3.Connection], rows: list[Product]) -> int:
    """Add products to the catalogue, and return how many."""
    ctx.record(target="catalogue", before=ctx.idempotency_key)
    with db:
        values = [(row.name, row.price, row.department, ctx.idempotency_key) for row in rows]
        db.executemany("INSERT INTO products VALUES (?, ?, ?, ?)", values)
    return len(rows)


@write_rows.reconcile
def rows_written(ctx: ToolContext, db: Use[sqlite3.Connection]) -> Happened | bool:
    (count,) = db.execute("SELECT count(*) FROM products WHERE batch = ?", (ctx.idempotency_key,)).fetchone()
    return Happened(count) if count else False


@write_rows.undo
def remove_rows(db: Use[sqlite3.Connection], before: str) -> None:
    with db:
        db.execute("DELETE FROM products WHERE batch = ?", (before,))


def scripted(request) -> dict:
    text = request.messages[0].text
    if request.agent == "splitter":
        return {"value": [line for line in text.splitlines() if line.strip()]}
    name, _, price = text.rpartition(",")
    return {"name": name, "price": price.strip(), "department": DEPARTMENTS.get(name.split(" ")[-1], "kitchen")}


def pipeline(model) -> Workflow[int]:
    splitter = Agent("splitter", model=model, instructions="Give each product's line, unchanged.", output=list[str])
    describer = Agent("describer", model=model, instructions="Describe this product.", output=Product)

    @workflow(budget=Budget(steps=200))
    async def import_prices(flow: Flow, price_list: str) -> int:
        """Import a price list into the catalogue, and return how many products were added."""
        lines = await flow.run(splitter, price_list)
        rows = await flow.map(describer, lines, concurrency=4)
        table = "\n".join(f"  {row.name}: {row.price:.2f} ({row.department})" for row in rows)
        if await flow.ask(f"Import these {len(rows)} products?\n{table}", choices=["yes", "no"]) != "yes":
            return 0
        return await flow.call(write_rows, rows=rows)

    return import_prices


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="such as anthropic:claude-sonnet-5-5")
    parser.add_argument("--prices", type=Path, help="UTF-8 text, as in 'oak table, 420'; by default a made-up list")
    parser.add_argument("--answer", choices=["yes", "no"], help="your review of the rows")
    parser.add_argument("--undo", action="store_true", help="take back the whole import")
    parser.add_argument("--folder", type=Path, default=Path("example-pipeline"), help="where the databases go")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    price_list = given.prices.read_text("utf-8-sig") if given.prices else PRICE_LIST
    import_prices = pipeline(given.model or ScriptedModel(scripted))

    def catalogue(run) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(given.folder / "catalogue.db")) as db:
            db.execute("CREATE TABLE IF NOT EXISTS products (name, price, department, batch)")
            yield db

    # The same list has the same run id, so starting it again only finds the run.
    run_id = "import-" + hashlib.sha256(price_list.encode()).hexdigest()[:12]
    with Runtime(given.folder / "agents.db", agents=[import_prices], resources={sqlite3.Connection: catalogue}) as rt:
        if given.undo:
            print(rt.undo(run_id))
            return 0
        run = rt.run(import_prices, price_list, run_id=run_id)
        if run.approvals and given.answer:
            rt.answer(run.approvals[0], given.answer, by="reviewer")
            run = rt.wait(run)

    if run.approvals:
        print(f"{run.approvals[0].arguments['question']}\nRun this again with --answer yes, or --answer no.")
    elif run.status == "completed":
        print(f"Imported {run.output} products, in {run.usage.steps} model calls.")
    else:
        print(f"The run {run.status}: {run.message}")
    return 1 if run.status in ("failed", "stopped") else 0


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except (BackstayError, OSError, UnicodeDecodeError) as error:
        raise SystemExit(str(error)) from None
