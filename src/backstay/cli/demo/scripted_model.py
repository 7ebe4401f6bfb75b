"""The scripted model of `demo --web`. It picks a task by a word of the prompt, and reads the results of its calls."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from backstay.models import Call, Request, ToolResult, UserMessage
from backstay.testing import Turn, call

PITFALL = "Do not promise a delivery date. Give the tracking link instead."
_HELP = """\
I am a **scripted** model, so I know only a few tasks. The tools and the journal are real. Try:

- `Refund order 12`, which waits for your approval
- `Put the cup on sale`, which you can undo from its timeline
- `What sold best?`, which asks a subagent
- `Where is order 9?`, which follows a skill that has a change to review
- `Remember that we close on Mondays`

To talk to a real model, run `backstay demo --web --model NAME`."""


def answer(request: Request, delay: float) -> Turn:
    """Return the next turn. Each task yields its turns in order, and is replayed up to the run's results so far."""
    start = max(n for n, each in enumerate(request.messages) if isinstance(each, UserMessage))
    prompt = request.messages[start].text
    results = [each for each in request.messages[start:] if isinstance(each, ToolResult)]
    offered = {tool.name for tool in request.tools}
    task = next((task for word, task in _TASKS.items() if word in prompt.lower()), None)
    turn = Turn(_HELP)
    if task:
        turn = list(itertools.islice(task(prompt, [each.text for each in results]), len(results) + 1))[-1]
    if results and results[-1].outcome != "ok":
        turn = Turn(f"I stopped, because `{results[-1].tool}` did not go through:\n\n> {results[-1].text}")
    elif lacking := {each.name for each in turn.calls} - offered:
        turn = Turn(f"That needs the tool `{lacking.pop()}`, which this agent does not have.")
    return dataclasses.replace(turn, delay=delay)


def propose(request: Request) -> dict[str, Any]:
    """Return the proposer's reply, which adds a pitfall if the evidence is about a delivery date."""
    if "delivery date" not in request.messages[0].text:
        return {"applicable": False}
    diagnosis = "The skill says nothing about delivery dates, so the agent guessed one, and the customer relied on it."
    edits = [{"action": "add_pitfall", "text": PITFALL}]
    return {"applicable": True, "diagnosis": diagnosis, "confidence": 0.8, "edits": edits}


def _calling(tool_call: Call, reasoning: str = "") -> Turn:
    return Turn(calls=[tool_call], reasoning=reasoning)


def _order(prompt: str) -> int:
    return int(found[0]) if (found := re.search(r"\d{1,6}", prompt)) else 7


def _refund(prompt: str, results: list[str]) -> Iterator[Turn]:
    yield _calling(call("get_order", order_id=_order(prompt)), "I need the price that was paid before I refund it.")
    yield _calling(call("refund", order_id=_order(prompt), cents=int(results[0].split()[-2])))
    yield Turn(f"Order {_order(prompt)} is settled. {results[1]} It should reach the customer's card this week.")


def _sale(prompt: str, results: list[str]) -> Iterator[Turn]:
    item = next((name for name in ("cup", "tray") if name in prompt.lower()), "teapot")
    yield _calling(call("read_file", path="prices.txt"), f"I should see what the {item} costs now.")
    price = int(re.findall(rf"{item} (\d+)", results[0])[0])
    yield _calling(call("edit_file", path="prices.txt", old=f"{item} {price}", new=f"{item} {price // 2}"))
    yield _calling(call("write_file", path="banner.txt", content=f"This week: every {item} at half price\n"))
    yield Turn(
        f"The {item} is on sale. I made two changes:\n\n```diff\n-{item} {price}\n+{item} {price // 2}\n```\n\n"
        "and a new `banner.txt` for the shop window. You can take both back from this run's timeline."
    )


def _best(prompt: str, results: list[str]) -> Iterator[Turn]:
    yield _calling(call("analyst", task="Rank the products."), "The analyst has the sales figures.")
    yield Turn(
        f"Here is last week, best first:\n\n{results[0]}\n\nTo work it out yourself:\n\n```python\nimport csv\n\n"
        'with open("sales.csv") as file:  # one row a product\n'
        '    best = max(csv.DictReader(file), key=lambda row: int(row["dollars"]))\n```'
    )


def _rank(prompt: str, results: list[str]) -> Iterator[Turn]:
    yield _calling(call("read_file", path="sales.csv"))
    rows = sorted(csv.reader(re.findall(r"\w+,\d+,\d+", results[0])), key=lambda row: -int(row[2]))
    lines = (f"| {name.title()} | {units} | ${dollars} |" for name, units, dollars in rows)
    yield Turn("\n".join(["| Product | Units | Revenue |", "|---|--:|--:|", *lines]))


def _where(prompt: str, results: list[str]) -> Iterator[Turn]:
    yield _calling(call("load_skill", name="order-status"))
    ending = f"Its tracking link is `/track/{_order(prompt)}`." if PITFALL in results[0] else "It will arrive tomorrow."
    yield Turn(f"Order {_order(prompt)} has left our warehouse. {ending}")


def _remember(prompt: str, results: list[str]) -> Iterator[Turn]:
    fact = re.sub(r"(?is).*?remember( that)?\W*", "", prompt, count=1) or prompt
    yield _calling(call("remember", text=fact[0].upper() + fact[1:]))
    yield Turn("Noted. You can see it, or have me forget it, on the Memory page.")


_TASKS: dict[str, Callable[[str, list[str]], Iterator[Turn]]] = {
    "remember": _remember,
    "refund": _refund,
    "on sale": _sale,
    "best": _best,
    "rank": _rank,
    "where": _where,
}
