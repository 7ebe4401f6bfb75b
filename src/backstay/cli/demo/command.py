"""The demo. A refund whose worker is killed half-way is paid once, and an undo keeps a person's later edit."""

import asyncio
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

from backstay import InvalidInput, Run, Runtime
from backstay.cli import agents
from backstay.cli.config import models
from backstay.cli.console import count, note, say, say_json
from backstay.cli.display import summarize_call
from backstay.cli.follower import Follower
from backstay.cli.options import Common, ModelOptions, flag, option
from backstay.models import Models


def demo(
    common: Common,
    model: ModelOptions,
    web: Annotated[bool, flag("--web", "Open the web app on a shop's data instead.")] = False,
    port: Annotated[int | None, option("N", "The port for --web. By default a free one.")] = None,
) -> int:
    """See a run survive kill -9 without repeating an action, and an undo keep your edit. It needs no key.

    It works in a temporary folder, with a scripted model unless --model names a real one.
    """
    from backstay.cli.demo import shop

    if model.model is None and model != ModelOptions():
        raise InvalidInput("These options are for a real model. Name it with --model.")
    if port is not None and not web:
        raise InvalidInput("--port is for the web app. Add --web.")
    chosen = models.chosen(model, agents.profiles_for(model), otherwise=())
    label = f"The model is {model.model}." if chosen else "The model is scripted (--model uses a real one)."
    if web:
        note(f"{label} The tools and the store are real, and are deleted when you stop it.", "dim")
        return _serve(common, chosen, port or 0)
    note(f"{label} The tools, the store and the kill are real.", "dim")
    _heading(f'A support agent is told: "{shop.REFUND_PROMPT}"')
    with tempfile.TemporaryDirectory(prefix="backstay-demo-") as name:
        folder = Path(name)
        killed = False
        while (run := _drive(folder, chosen)).status == "waiting":
            if _decide(folder, run):
                killed = _kill_worker(folder, chosen)
        if run.status == "completed":
            note(run.output)
        if paid := shop.payments(folder):
            _heading("The bank's own file says:")
            note("\n".join(f"  {line}" for line in paid))
        paid_once = killed and len(paid) == 1 and run.status == "completed"
        succeeded = paid_once and _demonstrate_undo(folder)
    if common.json:
        say_json({"ok": succeeded, "scripted": not chosen, "killed": killed, "payments": paid, "status": run.status})
    elif paid_once:
        say("\nThe worker was killed in the middle of the refund, and the refund happened exactly once.")
        say("The undo took back the agent's changes, and kept the person's." if succeeded else "The undo went wrong.")
    else:
        ending = run.message
        if not (ending or paid):
            ending = "The model never made the refund, so there was nothing to kill."
        say(f"\nThe demo did not work out: the run is {run.status}, with {count(len(paid), 'refund')}. {ending}")
    return 0 if succeeded else 1


def _serve(common: Common, model: Models | None, port: int) -> int:
    """Serve the web app on sample data, until the user stops it."""
    from backstay.cli.commands import serve
    from backstay.cli.demo import sample_data

    with tempfile.TemporaryDirectory(prefix="backstay-demo-") as name:
        asyncio.run(sample_data.populate(Path(name)))
        settings = sample_data.build_runtime(Path(name), model, delay=0.02).options
        browser = sys.stderr.isatty() and not common.json
        serve.serve_until_signal(
            settings, common, address="127.0.0.1", port=port, caller=sample_data.YOU, browser=browser
        )
    return 0


def _heading(text: str) -> None:
    note(f"\n{text}", "bold")


def _drive(folder: Path, model: Models | None) -> Run:
    """Start or continue the refund's run, and return it once it ends or waits."""
    from backstay.cli.demo import shop

    rt, agent = shop.refund_runtime(folder, model)
    with rt:
        earlier = rt.runs()
        after = rt.request(earlier[0].id).head if earlier else 0
        return Follower(rt, rt.start(agent, shop.REFUND_PROMPT, run_id=shop.RUN_ID), after=after).follow(ask=False)


def _decide(folder: Path, run: Run) -> bool:
    """Approve one refund unless one has been paid, and deny any other, which a real model may ask for.

    Return whether one was approved.
    """
    from backstay.cli.demo import shop

    granted = None if shop.payments(folder) else run.approvals[0]
    with Runtime(folder / "store.db", drive="none") as rt:
        for each in run.approvals:
            _heading(f"It waits for a person to approve: {each.tool} {summarize_call(each.tool, dict(each.arguments))}")
            if each is granted:
                rt.approve(each.id, by="demo")
                note("  The demo approves for you. A run can wait for days, with no process alive.")
            else:
                rt.deny(each.id, by="demo", reason="One refund is enough.")
                note("  The demo denies it: one refund is enough.")
    return granted is not None


def _demonstrate_undo(folder: Path) -> bool:
    """Undo an agent's edits after a person's. Return whether the files hold the person's edit and no other."""
    from backstay.cli.demo import shop

    def show(heading: str) -> dict[str, str]:
        _heading(heading)
        found = {path.name: path.read_text() for path in sorted(prices.parent.iterdir())}
        for name, text in found.items():
            note(f"  {name}: {', '.join(text.splitlines())}")
        return found

    rt, agent, prices = shop.pricing_runtime(folder)
    with rt:
        show("Next, the shop's folder holds:")
        _heading(f'A scripted agent is told: "{shop.SALE_PROMPT}"')
        run = Follower(rt, rt.start(agent, shop.SALE_PROMPT)).follow(ask=False)
        prices.write_text(prices.read_text().replace("tray 15", "tray 19"))
        show("Later a person raises the price of the tray, in the same file:")
        changes = len(rt.undo(run).reverted)
    now = show(f"The sale was a mistake. Undo takes back its {count(changes, 'change')}, and the folder now holds:")
    return changes == 2 and now == {prices.name: shop.PRICES.replace("tray 15", "tray 19")}


def _kill_worker(folder: Path, model: Models | None) -> bool:
    """Continue the run in another process, and kill that once it has paid. Return whether the kill ended it."""
    import multiprocessing

    from backstay.cli.demo import shop

    worker = multiprocessing.get_context("spawn").Process(target=shop.run_worker, args=(folder, model), daemon=True)
    with contextlib.chdir(folder):  # Otherwise Python would import from the user's folder while it starts.
        worker.start()
    try:
        _heading(f"A worker, process {worker.pid}, takes the run up.")
        while worker.is_alive() and not shop.payments(folder):
            worker.join(0.02)
        time.sleep(0.3)  # This lets its last line be shown.
    finally:
        killed = worker.is_alive()
        worker.kill()
        worker.join()
    if killed:
        note(f"  The money has left, but the result is not yet recorded: kill -9 {worker.pid}", "bold red")
        _heading("Another process resumes the run, and asks the tool what became of that call.")
    return killed
