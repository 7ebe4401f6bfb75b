"""A process that learns, and is killed at a given point on the way."""

import os
import signal
import sys
from pathlib import Path

from backstay.learning import proposals
from backstay.testing import ScriptedModel
from tests.learning import shop as desk
from tests.learning.shop import Shop, clerk, pitfall


def main(folder, store, fatal):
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
    around(proposals, "drafted")
    shop = Shop(folder, skill=None, store=store)
    shop.proposer = ScriptedModel(lambda request: reach("proposer") or pitfall())
    with shop.open(shop.agent(model=model, scorer=scorer)) as rt:
        rt.run(shop.desk, "Refund order 1", run_id="first")
        rt.learning.propose()


if __name__ == "__main__":
    main(*sys.argv[1:])
