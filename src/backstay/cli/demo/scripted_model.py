"""The scripted model of `demo --web`. It picks a task by a word of the prompt, and reads the results of its calls."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from backstay import Message
from backstay.models import Call, Request, Text, ToolResult, UserMessage
from backstay.testing import Turn, call

PITFALL = "Do not promise a delivery date. Give the tracking link instead."
_NEVER_MIND = re.compile(r"never\s*mind|forget it|cancel|withdraw", re.IGNORECASE)
_LATE_RESULT = re.compile(
    r"\[Call (?P<call>\S+) .*? Its outcome is '(?P<outcome>\w+)'.*?<result[^>]*>\s*(?P<text>.*?)\s*</result", re.DOTALL
)
_HELP = """\
I am a **scripted** model, so I know only a few tasks. The tools and the journal are real. Try:

- `Refund order 12`, which waits for your approval
- `Never mind`, which withdraws a refund that is waiting
- `Put the cup on sale`, which you can undo from its timeline
- `What sold best?`, which asks a subagent
- `Where is order 9?`, which follows a skill that has a change to review
- `Remember that we close on Mondays`

To talk to a real model, run `backstay demo --web --model NAME`."""


@dataclasses.dataclass
class _Task:
    """A prompt, and the results of the calls that were made for it, by their ids."""

    prompt: str
    results: dict[str, ToolResult] = dataclasses.field(default_factory=dict)


def answer(request: Request, delay: float) -> Turn:
    """Return the next turn. Each task yields its turns in order, and is replayed up to the run's results so far."""
    current, pending = _read(request.messages)
    prompt, results = current.prompt, list(current.results.values())
    if _NEVER_MIND.search(prompt):
        return dataclasses.replace(_never_mind(results, pending), delay=delay)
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
    if request.messages[0].text.endswith("What kind of message is it?"):
        return {"kind": "request"}
    if "delivery date" not in request.messages[0].text:
        return {"applicable": False}
    diagnosis = "The skill says nothing about delivery dates, so the agent guessed one, and the customer relied on it."
    edits = [{"action": "add_pitfall", "text": PITFALL}]
    return {"applicable": True, "diagnosis": diagnosis, "confidence": 0.8, "edits": edits}


def _read(messages: Sequence[Message]) -> tuple[_Task, list[ToolResult]]:
    """Return the task that it is the model's turn to go on with, and the calls that are still pending."""
    current = _Task("")
    task_of_call: dict[str, _Task] = {}
    for message in messages:
        if isinstance(message, ToolResult):
            current.results[message.call] = message
            task_of_call[message.call] = current
        elif isinstance(message, UserMessage) and message.result_of:
            late = _LATE_RESULT.match(message.text)
            if late and (task := task_of_call.get(late["call"])):
                outcome: Any = late["outcome"]
                task.results[late["call"]] = ToolResult((Text(late["text"]),), late["call"], message.result_of, outcome)
                if outcome != "not_started":  # The run of a call that was withdrawn does not go on.
                    current = task
        elif isinstance(message, UserMessage) and not message.text.startswith("["):  # Those are the runtime's notices.
            current = _Task(message.text)
    results = (task.results[id] for id, task in task_of_call.items())
    return current, [each for each in results if each.outcome == "pending"]


def _never_mind(results: list[ToolResult], pending: list[ToolResult]) -> Turn:
    if results and results[-1].outcome == "ok":
        return Turn("All right. I have withdrawn that request, so it will not run.")
    if results:
        return Turn(f"I could not withdraw it:\n\n> {results[-1].text}")
    if pending:
        return _calling(
            call("withdraw_pending_call", call=pending[-1].call), "They no longer want the call that waits."
        )
    return Turn("All right. Nothing is waiting, so there is nothing to withdraw.")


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
