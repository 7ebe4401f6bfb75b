"""Processes that learn, each killed at a given point on the way. They are forked, to import everything once."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import backstay.learning.service  # noqa: F401
from backstay.learning import proposals
from backstay.testing import ScriptedModel
from tests.learning import shop as desk
from tests.learning.shop import Shop, clerk, pitfall


def run_learner(folder, store, fatal):
    def reach(point):
        with Path(folder, "points").open("a") as file:
            file.write(point + "\n")
        if point == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def around(owner, name):
        real = getattr(owner, name)
        setattr(owner, name, lambda *given: (reach(f"before {name}"), real(*given), reach(f"after {name}"))[1])

    def model(request):
        reach(request.messages[0].text)
        return clerk(request)

    def scorer(run):
        reach("scorer")
        return desk.scorer(run)

    around(Path, "replace")
    around(proposals, "apply_answer")
    shop = Shop(folder, skill=None, store=store)
    shop.proposer = ScriptedModel(lambda request: reach("proposer") or pitfall())
    with shop.open(shop.agent(model=model, scorer=scorer)) as rt:
        rt.run(shop.desk, "Refund order 1", run_id="first")
        rt.learning.propose()


def main(folder, store, *rounds):
    """The processes of one round, joined by +, run together. Prints how they ended, and the skill as they left it."""
    for points in rounds:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=run_learner, args=(folder, store, point)) for point in points.split("+")]
        for step in (fork.Process.start, fork.Process.join):
            list(map(step, processes))
        print(
            json.dumps([[each.exitcode for each in processes], Shop(folder, skill=None).path.read_text()]), flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
