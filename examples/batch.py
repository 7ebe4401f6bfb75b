"""An overnight batch that labels reviews within a spend limit. Kill it at any time, and run it again.

    python examples/batch.py --usd 0.05    # stops at the limit
    python examples/batch.py --usd 1       # does only what is left
    python examples/batch.py --model anthropic:claude-sonnet-5-5 --reviews reviews.txt

With no `--model` a script plays the model, at a made-up price, so no key is needed.
"""

import argparse
import collections
import csv
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from backstay import Agent, BackstayError, Budget, Model, Price, Runtime, SpendLimit
from backstay.testing import ScriptedModel, Turn, call

GROUP = "reviews"
REMARKS = ["It came broken.", "It works, and came early.", "The box was wet and the lid broken.", "Good value."]


class Label(BaseModel):
    mood: Literal["good", "bad"]


def scripted(request) -> Turn:
    mood = "bad" if "broken" in request.messages[0].text else "good"
    return Turn(calls=[call(request.tools[-1].name, mood=mood)], delay=0.1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="such as anthropic:claude-sonnet-5-5")
    parser.add_argument("--price", type=float, nargs=2, metavar=("IN", "OUT"), help="of a million tokens, if unlisted")
    parser.add_argument("--usd", type=float, default=1, help="the most that the batch may cost, over all restarts")
    parser.add_argument("--reviews", type=Path, help="UTF-8 text, one review a line; by default 100 made-up ones")
    parser.add_argument("--folder", type=Path, default=Path("example-batch"), help="where the store and labels go")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    reviews = [f"Order {n}: {REMARKS[n % len(REMARKS)]}" for n in range(100)]
    if given.reviews:
        reviews = [line for line in given.reviews.read_text("utf-8-sig").splitlines() if line.strip()]

    # Each call reserves its worst case, so a low output limit lets the batch get close to its spend limit.
    model = ScriptedModel(scripted, price=Price(input=15, output=75), max_output_tokens=50)
    if given.model:
        price = given.price and Price(input=given.price[0], output=given.price[1])
        model = Model(given.model, max_output_tokens=1000, price=price)
    labeller = Agent("labeller", model=model, instructions="Label the review.", output=Label, budget=Budget(steps=10))

    limit = SpendLimit(usd=given.usd, per="group", window="total")
    with Runtime(given.folder / "agents.db", limits=[limit]) as rt:
        # The group is the batch's name in the store: what it has finished is neither done nor paid for again.
        runs = rt.map(labeller, reviews, group=GROUP, concurrency=4)
        spent = rt.usage(group=GROUP)

    with open(given.folder / "labels.csv", "w", newline="", encoding="utf-8") as file:
        labelled = zip(reviews, runs, strict=True)
        csv.writer(file).writerows((text, run.output.mood) for text, run in labelled if run.status == "completed")
    left = [run for run in runs if run.status != "completed"]
    print(f"{len(runs) - len(left)} of {len(runs)} labelled, in {spent.steps} model calls, for ${spent.usd:.4f}.")
    for reason, count in collections.Counter(run.reason for run in left).items():
        print(f"{count} left ({reason}): {next(run.message for run in left if run.reason == reason)}")
    return 1 if left else 0


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except UnicodeDecodeError:
        raise SystemExit("The file of reviews is not UTF-8. Save it as UTF-8, and run this again.") from None
    except (BackstayError, OSError) as error:
        raise SystemExit(str(error)) from None
