"""Small runs that show what a model can do at the user's own provider. They are made in a temporary store."""

import dataclasses
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

from backstay import Agent, Budget, Image, Model, Run, Runtime, tool
from backstay.models import Models, Reasoning

Finding: TypeAlias = tuple[Literal["ok", "warning", "failed"], str]
_BUDGET = Budget(steps=5, seconds=180)
_MAX_OUTPUT_TOKENS = 4096
_CODE = "4817"


@dataclasses.dataclass
class _Parcel:
    city: str
    kilos: int


def _try_tools(rt: Runtime, model: Models) -> Finding:
    asked = []

    @tool(effect="read")
    def locker_code(locker: int) -> str:
        """Look up the code of a locker."""
        asked.append(locker)
        return f"The code is {_CODE}."

    run = rt.run(Agent("tools", model=model, tools=[locker_code]), "What is the code of locker 12?", budget=_BUDGET)
    if run.status != "completed":
        return "failed", _why(run)
    if 12 not in asked:
        return "warning", 'The model did not make the call. If its server drops tools, use Model(..., tools="text").'
    if _CODE not in run.output:
        return "warning", "The model called a tool, but its answer left out the result."
    return "ok", "The model called a tool and used its result."


def _try_output(rt: Runtime, model: Models) -> Finding:
    prompt = "Describe this parcel: it goes to Oslo and weighs 7 kilos."
    run = rt.run(Agent("output", model=model, output=_Parcel), prompt, budget=_BUDGET)
    if run.status != "completed":
        return "failed", _why(run)
    if (run.output.city.lower(), run.output.kilos) != ("oslo", 7):
        return "warning", "The structured answer was valid, but wrong."
    return "ok", "The structured answer was valid and right."


def _try_image(rt: Runtime, model: Models) -> Finding:
    prompt = "Which colour is this image? Answer in one word."
    run = rt.run(Agent("image", model=model), prompt, attachments=[Image(_yellow_square())], budget=_BUDGET)
    if run.status != "completed":
        return "warning", _why(run)
    if "yellow" not in run.output.lower():
        return "warning", "The model did not name the colour of an image. It may take only text."
    return "ok", "The model saw an image."


def _try_reasoning(rt: Runtime, model: Models) -> Finding:
    if isinstance(model, Model) and model.reasoning in (None, "off"):
        model = dataclasses.replace(model, reasoning="low")
    prompt = "How many primes are there between 90 and 130? Answer with the number alone."
    run = rt.run(Agent("reasoning", model=model), prompt, budget=_BUDGET)
    if run.status != "completed":
        return "warning", _why(run)
    if not any(isinstance(part, Reasoning) for message in rt.messages(run.thread) for part in message.parts):
        return "warning", "The model was asked to reason, but returned no reasoning. It may have none, or hide it."
    return "ok", "The model reasoned, apart from its answer."


TRIALS: dict[str, Callable[[Runtime, Models], Finding]] = {
    "tools": _try_tools,
    "output": _try_output,
    "image": _try_image,
    "reasoning": _try_reasoning,
}


def try_model(trial: str, model: Models) -> Finding:
    """Make one of the `TRIALS`, and return how it went."""
    if isinstance(model, str):
        model = Model(model)
    if isinstance(model, Model):
        model = dataclasses.replace(model, max_output_tokens=model.max_output_tokens or _MAX_OUTPUT_TOKENS)
    with tempfile.TemporaryDirectory() as folder, Runtime(Path(folder, "doctor.db")) as rt:
        return TRIALS[trial](rt, model)


def _why(run: Run[Any]) -> str:
    return f"The run {run.status}: {run.message}"


def _yellow_square() -> bytes:
    """Return a PNG file."""
    import PIL.Image

    PIL.Image.new("RGB", (64, 64), "yellow").save(file := io.BytesIO(), "PNG")
    return file.getvalue()
