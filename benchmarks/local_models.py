"""Backstay beside Pydantic AI, on one model of a running Ollama server.

    python -m benchmarks.local_models MODEL [--url http://localhost:11434] [--contenders ...] [--groups ...]

Each task's outcome goes to stderr, and the table to stdout. Exits with 1 if Backstay gets fewer tasks right than
another contender, or completes a run whose answer is no answer.
"""

import argparse
import collections
import functools
import json
import re
import sys
import tempfile

import pydantic_core

from . import local_tasks, report
from .local_tasks import GROUPS, INSTRUCTIONS, TOOLS, Task

MAX_OUTPUT_TOKENS = 120
MAX_REQUESTS = 6
# An empty answer, the markup of a call or a result, or reasoning. A runtime can see these without knowing the task.
NO_ANSWER = re.compile(r'\A\s*(\(no answer\))?\s*\Z|</?tool_(call|response)>|"arguments"\s*:|</?think>')
OUTCOMES = ("right", "wrong answer", "failed", "wrongly completed")


class Failed(Exception):
    """The contender said that it has no answer."""


def backstay(task: Task, name: str, url: str):
    from backstay import Agent, Budget, Model, Runtime

    model = Model(f"ollama:{name}", base_url=url, temperature=0, max_output_tokens=MAX_OUTPUT_TOKENS)
    output = {"output": task.output} if task.output else {}
    agent = Agent("clerk", model=model, instructions=INSTRUCTIONS, tools=TOOLS if task.call else (), **output)
    with tempfile.TemporaryDirectory() as folder, Runtime(f"{folder}/store.db") as rt:
        run = rt.run(agent, task.prompt, budget=Budget(steps=MAX_REQUESTS))
        if run.status != "completed":
            raise Failed(run.message)
        return run.output


def pydantic_ai(task: Task, name: str, url: str, *, native: bool = False):
    from pydantic_ai import Agent, AgentRunError, NativeOutput, UsageLimits
    from pydantic_ai.models.ollama import OllamaModel
    from pydantic_ai.providers.ollama import OllamaProvider

    agent = Agent(
        OllamaModel(name, provider=OllamaProvider(base_url=f"{url}/v1")),
        instructions=INSTRUCTIONS,
        tools=TOOLS if task.call else (),
        output_type=NativeOutput(task.output) if native and task.output else task.output or str,
        retries=3,  # As many as Backstay's reminders.
        model_settings={"temperature": 0, "extra_body": {"max_tokens": MAX_OUTPUT_TOKENS}},
    )
    try:
        return agent.run_sync(task.prompt, usage_limits=UsageLimits(request_limit=MAX_REQUESTS)).output
    except AgentRunError as error:
        raise Failed(str(error)) from None


CONTENDERS = {
    "backstay": backstay,
    "pydantic-ai": pydantic_ai,
    "pydantic-ai-native": functools.partial(pydantic_ai, native=True),
}


def judge(task: Task, answer: object, calls: list[tuple]) -> str:
    """Return the outcome of a run that completed. Case does not matter, and a read may be repeated."""
    if task.output:
        is_right = json.loads(pydantic_core.to_json(answer).lower()) == task.answer
    elif NO_ANSWER.search(answer):
        return "wrongly completed"
    else:
        is_right = task.answer in answer.lower()
    writes = [call for call in calls if call[0] in ("refund", "tag")]
    has_acted = task.call is None or (task.call in calls and writes in ([], [task.call]))
    return "right" if is_right and has_acted else "wrong answer"


def attempt(contender: str, task: Task, name: str, url: str) -> str:
    local_tasks.calls.clear()
    try:
        answer = CONTENDERS[contender](task, name, url)
        outcome = judge(task, answer, local_tasks.calls)
    except Failed as error:
        answer, outcome = str(error), "failed"
    print(f"{contender}: {outcome}: {task.prompt} {local_tasks.calls} {answer!r:.200}", file=sys.stderr)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--url", default="http://localhost:11434")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    given = parser.parse_args()
    totals, rows = {}, []
    for contender in given.contenders:
        outcomes = [[attempt(contender, task, given.model, given.url) for task in GROUPS[g]] for g in given.groups]
        totals[contender] = total = collections.Counter(each for group in outcomes for each in group)
        rows.append([contender, *(str(group.count("right")) for group in outcomes), *(str(total[o]) for o in OUTCOMES)])
    report.print_table(given.model, ["contender", *given.groups, *OUTCOMES], rows)
    best = max(total["right"] for total in totals.values())
    ours = totals.get("backstay")
    return int(ours is not None and (ours["right"] < best or ours["wrongly completed"] > 0))


if __name__ == "__main__":
    sys.exit(main())
