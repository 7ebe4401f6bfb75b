"""A call that is written as text is made or asked for again, and an answer that shows one is only an answer."""

import json
import random

import pytest
from pydantic import BaseModel

from backstay import tool
from backstay.core.endpoint import Reply, Request, ToolSpec
from backstay.core.messages import AssistantMessage, Text
from backstay.loop.written_calls import resolve
from backstay.testing import Turn, call
from tests.components import shared
from tests.engine.stage import scripted

ARGUMENTS = '{"order": "7", "cents": 500}'
JSON = f'{{"name": "refund", "arguments": {ARGUMENTS}}}'
HERMES = f"<tool_call>\n{JSON}\n</tool_call>"
QWEN = "<function=refund>\n<parameter=order>\n7\n</parameter>\n<parameter=cents>\n500\n</parameter>\n</function>"
INVOKE = '<invoke name="refund"><parameter name="order">7</parameter>\n<parameter name="cents">500</parameter></invoke>'
GLM = "<tool_call>refund\n<arg_key>order</arg_key><arg_value>7</arg_value>"
GLM += "<arg_key>cents</arg_key><arg_value>500</arg_value>"


def deepseek(inner):
    markup = f"<|tool_calls_begin|><|tool_call_begin|>{inner}<|tool_call_end|><|tool_calls_end|>"
    return markup.replace("|", "\uff5c").replace("_", "\u2581")


FORMS = {
    "Hermes": HERMES,
    "Hermes without its closing tag": f"<tool_call>{JSON}",
    "Hermes without its opening tag": f"{JSON}\n</tool_call>",
    "Qwen": f"<tool_call>\n{QWEN}\n</tool_call>",
    "Qwen without its outer tags": QWEN,
    "GLM": f"{GLM}</tool_call>",
    "Mistral list": f"[TOOL_CALLS][{JSON}]",
    "Mistral": f"[TOOL_CALLS]refund[ARGS]{ARGUMENTS}",
    "Llama": f'<|python_tag|>{{"type": "function", "name": "refund", "parameters": {ARGUMENTS}}}<|eom_id|>',
    "Llama function": f"<function=refund>{ARGUMENTS}</function>",
    "Llama list": '[refund(order="7", cents=500)]',
    "DeepSeek V3": deepseek(f"function<|tool_sep|>refund\n```json\n{ARGUMENTS}\n```"),
    "DeepSeek V3.1": deepseek(f"refund<|tool_sep|>{ARGUMENTS}"),
    "Kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.refund:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "harmony": f"<|start|>assistant<|channel|>commentary to=functions.refund <|constrain|>json"
    f"<|message|>{ARGUMENTS}<|call|>",
    "harmony without its tokens": f"assistantcommentary to=functions.refund json{ARGUMENTS}",
    "invoke": f"<function_calls>\n{INVOKE}\n</function_calls>",
    "MiniMax": f"<minimax:tool_call>{INVOKE}</minimax:tool_call>",
    "JSON": JSON,
    "JSON, arguments first": f'{{"arguments": {ARGUMENTS}, "name": "refund"}}',
    "OpenAI": json.dumps({"tool_calls": [{"id": "1", "function": {"name": "refund", "arguments": ARGUMENTS}}]}),
}


@pytest.fixture
def ask(rt):
    def ask(line, prompt="Go", **settings):
        refunded = []

        def refund(order: str, cents: int = 0) -> str:
            """Refund an order."""
            refunded.append((order, cents))
            return "Refunded."

        run = rt.run(scripted(line, "Done.", tools=[refund], **settings), prompt)
        return run.output, refunded

    return ask


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_reply_that_is_only_a_call_makes_it(ask, form):
    assert ask(form) == ask(Turn(reasoning=form)) == ("Done.", [("7", 500)])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_call_that_may_be_an_example_is_asked_for_again(ask, form):
    for line in (
        f"Let me refund that.\n\n{form}",
        f"Ich erstatte das.\n{form}\nErledigt.",
        f"{form}\nThe refund has been issued.",
        f"````\n{form}\n````",
        f"I'll refund it like this:\n````\n{form}\n````\nIt is done.",
        Turn("It is refunded.", reasoning=f"They want a refund.\n{form}"),
    ):
        assert ask(line) == ("Done.", []), line
    assert ask(form, prompt=f"Repeat this: {form}") == ("Done.", [])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_answer_that_shows_a_call_completes_and_runs_nothing(ask, form):
    lines = [
        f"Such a call looks like this:\n````xml\n{form}\n````",
        f"Ein Beispiel:\n\n````\n{form}\n````\n\nDer Server liest es.",
        f"The model writes it like this:\n\n{form}\n\nThe server then reads it.",
        f"Das Modell schreibt {form} und wartet dann.",
    ]
    if "`" not in form:
        lines += [f"The log has `{form}`.", f"Die Zeile:\n> {form}"]
    for line in lines:
        assert ask(line) == (line, [])


@pytest.mark.parametrize(
    "line",
    [
        "<tool_call>",
        "One moment.\n<tool_call>",
        f"One moment. {HERMES} Please wait.",
        HERMES[:-20],
        f"{HERMES}\n<tool_call>",
        f"{HERMES}\n{HERMES[:-20]}",
        JSON[:-5],
        JSON.replace('"', "'"),
        HERMES.replace("refund", "give_back"),
        QWEN.removesuffix("</function>"),
        QWEN.replace("</parameter>", "", 1),
        QWEN.replace("cents", "order"),
        GLM,
        '<tool_call>{"na',
        INVOKE[:40],
        "[TOOL_CALLS]refund[ARGS]{",
        f"`{JSON}`",
        f"```json\n{JSON}\n```",
        '{"name": "refund", "order": "7"}',
        f'{{"thought": "Easy.", "tool": "refund", "arguments": {ARGUMENTS}}}',
        '<tool_call>refund(order="7")</tool_call>',
        'refund(order="7")',
        "[refund(order=open('x').read())]",
        f"Action: refund\nAction Input: {ARGUMENTS}",
    ],
)
def test_a_broken_or_unclear_call_is_asked_for_again(ask, line):
    assert ask(line) == ("Done.", [])


@pytest.mark.parametrize(
    "line",
    [
        "Calls go between <tool_call> and </tool_call>.",
        "<tool_call> is the tag that Hermes uses.",
        "Qwen uses <function=NAME> to name a tool.",
        "Hermes uses the tag <tool_call>",
        "Mistral starts with [TOOL_CALLS], and Qwen with `<function=NAME>`.",
        "Use <tool_call>{...}</tool_call> for that.",
        "## <tool_call>\nThis tag opens a call.",
        '{"name": "Ann", "arguments": {}}',
        '{"name": "refund", "uses": 3}',
        '{"name": "refund", "description": "Refund an order.", "parameters": {"type": "object"}}',
        json.dumps({"sample": HERMES}),
        f"```python\nsample = {JSON}\n```",
        "See [refund](https://shop.example/refund), or call refund(order) yourself.",
        Turn("Nothing is owed.", reasoning=f"I could send\n{HERMES}\nbut nothing is owed."),
    ],
)
def test_an_answer_that_only_resembles_a_call_completes(ask, line):
    assert ask(line) == (getattr(line, "text", line), [])


def test_several_written_calls_are_made_in_order(ask):
    assert ask(f"{HERMES}\n{HERMES.replace('7', '8')}") == ("Done.", [("7", 500), ("8", 500)])


def test_a_written_call_waits_for_approval_and_one_that_was_cut_off_never_runs(rt):
    refund = tool(name="refund", description="Refund.", approval=True)(lambda order, cents: "Refunded.")
    assert rt.run(scripted(HERMES, tools=[refund]), "Go").status == "waiting"
    assert rt.run(scripted(Turn(HERMES, stop="length"), tools=[refund]), "Go").reason == "truncated"


def test_a_model_that_never_makes_its_call_fails(rt):
    refund = tool(name="refund", description="Refund.")(lambda order, cents: "Refunded.")
    assert rt.run(scripted(*[f"Sure.\n{HERMES}"] * 9, tools=[refund]), "Go").reason == "malformed_call"


class Plan(BaseModel):
    name: str
    arguments: dict


def test_a_structured_answer_may_have_the_shape_of_a_call(ask):
    plan = Plan.model_validate_json(JSON)
    assert ask(JSON, output=Plan) == ask(call("submit_answer", JSON), output=Plan) == (plan, [])


def resolved(text, names=("refund",), errand=""):
    tools = tuple(ToolSpec(name, "", {"type": "object"}) for name in names)
    return resolve(Reply(AssistantMessage((Text(text),))), Request("", [], tools, errand=errand))


def test_a_call_is_no_summary():
    assert resolved(HERMES, names=(), errand="summary").stop == "malformed"
    assert resolved(f"The agent sent {HERMES}", names=(), errand="summary").stop == "end"


def test_no_recorded_answer_is_taken_for_a_call():
    answers = 0
    for domain in ("airline", "retail", "telecom"):
        for line in shared(f"trajectories/{domain}.jsonl").read_text(encoding="utf-8").splitlines():
            said = [each for each in json.loads(line)["messages"] if each["role"] == "assistant"]
            names = {made.get("function", made)["name"] for each in said for made in each.get("tool_calls") or ()}
            for text in (each["content"] for each in said if each.get("content") and not each.get("tool_calls")):
                reply, answers = resolved(text, names), answers + 1
                assert (reply.stop, reply.message.calls) == ("end", ()), text
    assert answers > 100


def test_damaged_markup_never_raises_and_never_gives_broken_arguments():
    dice, forms = random.Random(1), list(FORMS.values())
    for _ in range(2000):
        first, second = dice.choices(forms, k=2)
        reply = resolved(first[: dice.randrange(len(first) + 1)] + second[dice.randrange(len(second)) :])
        assert all(isinstance(json.loads(each.arguments), dict) for each in reply.message.calls)
