"""A skill learns a house rule from one correction, and is changed only after it has passed a test.

    python examples/learning.py

With a provider's key set, or BACKSTAY_MODEL, a real model does the work and proposes the edit. A small local one will
do. That takes some 25 short requests, and at most 200,000 tokens for learning. With neither, a scripted model stands
in.
"""

import tempfile
from pathlib import Path

from backstay import Agent, Budget, DefinitionError, Model, Runtime
from backstay.learning import Learning
from backstay.models import default_model
from backstay.skills import Skills
from backstay.testing import ScriptedModel

SKILL = """---
name: files
description: Name a file.
metadata:
  version: "1.0"
  learning: auto
---

Answer with the file name only.
"""
# The proposer never sees these. They decide which of its edits is tested, and whether that one is adopted.
CASES = [
    {"prompt": f"Name the file for: {title}", "expected": title.lower().replace(" ", "-") + ".md"}
    for title in (
        *("Lunch Menu", "Desk Plan", "Phone List", "Leave Form", "Style Guide", "Cost Report"),
        *("Event Budget", "Visitor Log", "Project Brief", "Sales Targets", "Door Codes", "Weekly Update"),
    )
]


def scripted(request):
    """It follows the skill's text: hyphens only if that says so. Asked as the proposer, it adds the rule."""
    prompt = request.messages[0].text
    if "Should the skill change?" in prompt:
        edit = {"action": "add_pitfall", "text": "Use lower case and hyphens, and end the name in .md."}
        return {"applicable": True, "diagnosis": "The form of a name is missing.", "confidence": 0.9, "edits": [edit]}
    title = prompt.partition(": ")[2]
    return title.lower().replace(" ", "-") + ".md" if "hyphens" in request.instructions else title


def choose_model():
    try:
        name = default_model()
    except DefinitionError:
        print("No key is set, so a scripted model stands in.")
        return ScriptedModel(scripted)
    # At its usual temperature, a small model's answers vary too much for a test of twelve cases.
    return Model(name, temperature=0, max_output_tokens=1000) if name.startswith("ollama:") else name


def main(folder: Path) -> None:
    (folder / "skills/files").mkdir(parents=True)
    (folder / "skills/files/SKILL.md").write_text(SKILL)
    skills = Skills(folder / "skills")
    clerk = Agent("clerk", model=choose_model(), instructions="You work in an office.", tools=[skills])
    learning = Learning(cases=CASES, budget=Budget(tokens=200_000), every=None)

    with Runtime(folder / "agents.db", agents=[clerk], learning=learning) as rt:
        run = rt.run(clerk, "Name the file for: Summer Party")
        print("Before:", run.output)
        correction = "File names are lower case with hyphens, and end in .md, as in summer-party.md."
        rt.feedback(run, score=0, correction=correction)

        report = rt.learning.propose()
        for proposal in report.proposals:
            print(f"\n{proposal.diff}\n{proposal.status}: {proposal.reason}\n")
        for skip in report.skipped:
            print(f"Skipped {skip.subject}: {skip.reason}")

        print("After:", rt.run(clerk, "Name the file for: Expense Claims").output)
        for version in rt.learning.versions("files"):
            print(f"Version {version.version} ({version.trigger}) {version.reason}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
