"""How an agent's prompt is kept within its model's window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from backstay.core.errors import DefinitionError
from backstay.core.messages import storable
from backstay.core.model import ModelFunction, Models, check_model_function


@dataclass(frozen=True, kw_only=True)
class Compaction:
    """Settings for previewing large results, masking old ones and summarising old turns.

    A size is a whole number of tokens, or a fraction of the model's window less what the answer needs.

    Args:
        auto: False compacts only when `Runtime.compact` asks for it.
        model: Writes the summaries. It may be a function of the run. The default is the run's own model.
        trigger: The size of prompt at which to compact.
        keep: How much of the latest turns a compaction leaves as it is. At most half the trigger is kept.
        preview: A larger result is shown as a preview. A fraction comes to at most 25,000 tokens.
        keep_results: Tools, or their names, whose results always stay word for word.
        pin: Texts that every compaction puts in the prompt.
        count: Gives the tokens of a text, in place of the built-in estimate.
        recall: False does not offer the `recall` tool, for a model that cannot call tools.
        summary_prompt: The summariser's instructions: text, or a template or function of `words` and `focus`.
        notice: What the model is told ahead of the summary.
    """

    auto: bool = True
    model: Models | ModelFunction | None = None
    trigger: float = 0.85
    keep: float = 0.25
    preview: float = 0.25
    keep_results: Sequence[Any] = ()
    pin: Sequence[str] = ()
    count: Callable[[str], int] | None = None
    recall: bool = True
    summary_prompt: str | Callable[..., Any] | None = None
    notice: str = ""

    def __post_init__(self) -> None:
        check_model_function("Compaction", self.model)
        for name in ("trigger", "keep", "preview"):
            size = getattr(self, name)
            is_size = (type(size) is int and size >= 100) or (type(size) is float and 0 < size <= 1)
            _require(name, is_size, "a fraction above 0 and up to 1.0, or a whole number of tokens from 100 up")
        for name in ("auto", "recall"):
            _require(name, isinstance(getattr(self, name), bool), "True or False")
        for name, wanted in (("keep_results", "a list of tools or their names"), ("pin", "a list of texts")):
            given = getattr(self, name)
            texts = list(given) if isinstance(given, list | tuple) else [given]
            if name == "keep_results":
                texts = [getattr(each, "name", None) or getattr(each, "__name__", each) for each in texts]
            _require(name, all(isinstance(each, str) for each in texts), wanted)
            object.__setattr__(self, name, tuple(map(storable, texts)))
        _require("count", self.count is None or callable(self.count), "a function from text to its tokens")
        _require("notice", isinstance(self.notice, str), "text")
        prompt = self.summary_prompt
        _require("summary_prompt", isinstance(prompt, str | None) or callable(prompt), "text, a template or a function")


def _require(setting: str, holds: bool, wanted: str) -> None:
    if not holds:
        raise DefinitionError(f"Compaction: {setting}= must be {wanted}.")
