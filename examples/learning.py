"""A skill learns a house rule from one correction, and is changed only after it has passed a test.

    python examples/learning.py

With a provider's key set, or BACKSTAY_MODEL, a real model does the work and proposes the edit. That takes some 25
small requests, and at most 200,000 tokens for learning. With neither, a scripted model stands in.
"""

import re
import tempfile
from datetime import datetime
from pathlib import Path

from backstay import Agent, Budget, DefinitionError, Runtime
from backstay.learning import Learning
from backstay.models import default_model
from backstay.skills import Skills
from backstay.testing import ScriptedModel, call

SKILL = """---
name: ledger
description: How to write a line of the expense ledger. Use it to book any expense.
metadata:
  version: "1.0"
  learning: auto
---

## Procedure

1. Answer with one line and nothing else: date;item;amount
2. Write the date as YYYY-MM-DD, and the item as it was given.
"""
# The proposer never sees these. They decide whether its edit is adopted.
CASES = [
    {"prompt": f"Book ${cents / 100:.2f} for {item} on {day} May 2025.", "expected": f"2025-05-{day};{item};{cents}"}
    for day, item, cents in [
        (11, "lunch", 1875),
        (12, "stamps", 420),
        (13, "parking", 900),
        (14, "paper", 1299),
        (15, "coffee", 365),
        (16, "hotel", 14050),
        (17, "train", 5610),
        (18, "cables", 2399),
    ]
]


def scripted(request):
    """It follows the skill's text: cents only if that says so. Asked as the proposer, it adds the rule."""
    first = request.messages[0].text
    if "Should the skill change?" in first:
        edit = {"action": "add_pitfall", "text": "Write the amount in whole cents, with no sign and no point."}
        return {
            "applicable": True,
            "diagnosis": "The unit of the amount is missing.",
            "confidence": 0.9,
            "edits": [edit],
        }
    if len(request.messages) == 1:
        return call("load_skill", name="ledger")
    amount, item, day = re.fullmatch(r"Book \$(\S+) for (\w+) on (.+)\.", first).groups()
    if "whole cents" in request.messages[-1].text:
        amount = int(amount.replace(".", ""))
    return f"{datetime.strptime(day, '%d %B %Y'):%Y-%m-%d};{item};{amount}"


def main(folder: Path) -> None:
    try:
        model = default_model()
    except DefinitionError:
        model = ScriptedModel(scripted)
        print("No key is set, so a scripted model stands in.")
    (folder / "skills/ledger").mkdir(parents=True)
    (folder / "skills/ledger/SKILL.md").write_text(SKILL)
    clerk = Agent("clerk", model=model, instructions="You book expenses.", tools=[Skills(folder / "skills")])
    learning = Learning(cases=CASES, budget=Budget(tokens=200_000), every=None)

    with Runtime(folder / "agents.db", agents=[clerk], learning=learning) as rt:
        run = rt.run(clerk, "Book $42.50 for taxi on 3 March 2025.")
        print("Before:", run.output)
        rt.feedback(run, score=0, correction="Our ledger takes amounts in whole cents, as in 4250.")

        report = rt.learning.propose()
        for proposal in report.proposals:
            print(f"\n{proposal.diff}\n{proposal.status}: {proposal.reason}\n")
        for skip in report.skipped:
            print(f"Skipped {skip.subject}: {skip.reason}")

        print("After:", rt.run(clerk, "Book $7.25 for tape on 9 June 2025.").output)
        for version in rt.learning.versions("ledger"):
            print(f"Version {version.version} ({version.trigger}) {version.reason}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
