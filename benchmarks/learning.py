"""What learning gains on a real model, on tasks that it never saw.

    python -m benchmarks.learning ollama:NAME [--url http://localhost:11434]
    python -m benchmarks.learning anthropic:claude-sonnet-5-5      # with the provider's key set

For each family, an agent does the training tasks one by one. A checker corrects each wrong answer, and a round of
learning follows. "Ungated" adopts the first candidate of each proposal untested. "Gated" adopts only what the gate
accepts, with no person. Answers and proposals go to stderr, and the table to stdout.
"""

import argparse
import asyncio
import shelve
import sys
import tempfile
from collections.abc import MutableMapping
from pathlib import Path

from backstay import Agent, AsyncRuntime, Learning, Model
from backstay.models import Endpoints
from backstay.skills import Skills

from . import report
from .learning_tasks import FAMILIES, Family

INSTRUCTIONS = "You work in an office. Be brief."
CONDITIONS = ("no skill", "first skill", "ungated edits", "gated edits")
SKILL = "---\nname: {0.name}\ndescription: {0.description}\nmetadata:\n  learning: auto\n---\n{0.first_skill}\n"


class Reusing:
    """An endpoint that sends each distinct request once, so conditions with the same skill get the same answers."""

    def __init__(self, endpoint, replies: MutableMapping) -> None:
        self._endpoint, self._replies = endpoint, replies
        self.name, self.retries = endpoint.name, endpoint.retries
        self.ceiling, self.takes_schema = endpoint.ceiling, endpoint.takes_schema

    async def ask(self, request, on_delta):
        said = [(each.role, each.text) for each in request.messages]
        key = repr((self.name, request.instructions, said, request.tools, request.output_schema))
        if key not in self._replies:
            self._replies[key] = await self._endpoint.ask(request, on_delta)
        return self._replies[key]


def log(*parts: object) -> None:
    print(*parts, file=sys.stderr, flush=True)


async def answer(rt: AsyncRuntime, agent: Agent, prompt: str):
    """Return a run and its answer. One that is cut off is a wrong answer, and any other failure is no measurement."""
    run = await rt.run(agent, prompt)
    if run.status != "completed" and run.reason not in ("truncated", "empty_answer"):
        raise SystemExit(f"The model did not answer: {run.message}")
    return run, run.output if run.status == "completed" else ""


async def train(rt: AsyncRuntime, agent: Agent, family: Family, *, is_gated: bool) -> None:
    for prompt, right in family.training:
        run, said = await answer(rt, agent, prompt)
        log(f"  training: {prompt!r} -> {said!r}")
        if not (correction := family.correction(said, right)):
            continue
        await rt.feedback(run, correction=correction)
        for proposal in (await rt.learning.propose()).proposals:
            log(f"  {proposal.status}, of {proposal.candidates}: {proposal.diagnosis!r}. {proposal.reason}")
            if proposal.status == "waiting":
                await (rt.learning.reject if is_gated else rt.learning.accept)(proposal)


async def measure(model, questions: str, family: Family, condition: str, tasks: list[tuple[str, str]]) -> int:
    """Return how many of the tasks are answered exactly right under this condition."""

    def scorer(run, expected):
        return None if expected is None else family.score(run.output, expected)

    log(f"{family.name}, {condition}")
    is_gated = condition == "gated edits"
    cases = [{"prompt": prompt, "expected": right} for prompt, right in family.gate] if is_gated else ()
    with tempfile.TemporaryDirectory() as folder:
        (skill := Path(folder, family.name, "SKILL.md")).parent.mkdir()
        skill.write_text(SKILL.format(family))
        tools = [] if condition == "no skill" else [Skills(skill.parent)]
        agent = Agent("clerk", model=model, instructions=INSTRUCTIONS, tools=tools, scorer=scorer if is_gated else None)
        learning = Learning(cases=cases, every=None, questions=questions)
        async with AsyncRuntime(Path(folder, "agents.db"), agents=[agent], learning=learning) as rt:
            if condition.endswith("edits"):
                await train(rt, agent, family, is_gated=is_gated)
            answers = [((await answer(rt, agent, prompt))[1].strip(), right) for prompt, right in tasks]
    log(f"  answers: {[said for said, _ in answers]}")
    return sum(said == right for said, right in answers)


async def compare(model, questions: str, families: list[Family], *, is_final: bool = True) -> list[list[str]]:
    """Return a row for each family. Unless `is_final`, the held-out tasks are left alone and the gate's are scored."""
    rows = []
    for family in families:
        tasks = family.held_out if is_final else family.gate
        counts = [await measure(model, questions, family, condition, tasks) for condition in CONDITIONS]
        rows.append([family.name, *(f"{count}/{len(tasks)} ({count / len(tasks):.0%})" for count in counts)])
        log(rows[-1])
    return rows


async def main() -> None:
    names = [family.name for family in FAMILIES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--url", help="the model's server, if it is not the provider's usual one")
    parser.add_argument("--families", nargs="+", choices=names, default=names)
    parser.add_argument("--replies", help="a file that keeps the model's replies, to continue a run that was stopped")
    parser.add_argument("--tune", action="store_true", help="score the gate's tasks, and not the held-out ones")
    given = parser.parse_args()
    is_local = given.model.startswith("ollama:")
    # Hosted reasoning models refuse a temperature, and need room to think.
    settings = {"temperature": 0, "max_output_tokens": 60} if is_local else {}
    endpoints = Endpoints()
    (endpoint,) = endpoints.resolve(Model(given.model, base_url=given.url, **settings))
    families = [family for family in FAMILIES if family.name in given.families]
    with tempfile.TemporaryDirectory() as folder, shelve.open(given.replies or f"{folder}/replies") as replies:
        try:
            model, questions = Reusing(endpoint, replies), "stepwise" if is_local else "auto"
            rows = await compare(model, questions, families, is_final=not given.tune)
        finally:
            await endpoints.close()
    report.print_table(f"{given.model}, {'gate' if given.tune else 'held-out'} tasks", ["family", *CONDITIONS], rows)


if __name__ == "__main__":
    asyncio.run(main())
