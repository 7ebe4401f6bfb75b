"""How chat templates mark reasoning inside a reply's text, for servers that pass the marks on."""

import re

from backstay.models.wire import is_object

# Each opening mark, in lower case, with the marks that close it.
_REASONING = {
    "<think>": ("</think>",),
    "<thinking>": ("</thinking>",),
    "<thought>": ("</thought>",),
    "<reasoning>": ("</reasoning>",),
    "<seed:think>": ("</seed:think>",),
    "[think]": ("[/think]",),
    "\u25c1think\u25b7": ("\u25c1/think\u25b7",),
    "<|begin_of_thought|>": ("<|end_of_thought|>",),
    "<|start_thinking|>": ("<|end_thinking|>",),
    "<|channel>thought": ("<channel|>",),
    "<|channel|>analysis<|message|>": ("<|end|>",),
    "<|start|>assistant<|channel|>analysis<|message|>": ("<|end|>",),
}
_ANSWERS = {
    "<|begin_of_solution|>": ("<|end_of_solution|>",),
    "<|start_response|>": ("<|end_response|>",),
    "<|channel|>final<|message|>": ("<|return|>", "<|end|>"),
    "<|start|>assistant<|channel|>final<|message|>": ("<|return|>", "<|end|>"),
}

MARKERS = {
    "start": {mark: f"reasoning {mark}" for mark in _REASONING} | {mark: f"text {mark}" for mark in _ANSWERS},
    **{f"reasoning {mark}": dict.fromkeys(ends, "start") for mark, ends in _REASONING.items()},
    **{f"text {mark}": dict.fromkeys(ends, "text") for mark, ends in _ANSWERS.items()},
}
"""For `Sections`. The first word of a section's name is its kind."""

# The closing marks whose opening one a template may put in the prompt, so that the reply never has it.
_UNOPENED = re.compile(r"(?i)</(?:seed:)?think>|</thought>|\[/think\]|\u25c1/think\u25b7|<channel\|>")
_OPENING = re.compile("|".join(map(re.escape, _REASONING)), re.I)
# gpt-oss, when the server strips its special tokens.
_STRIPPED = re.compile(r"(?s)analysis(\S.*?)assistantfinal(.*)")


def split_unopened(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer of a text that has no opening mark. The reasoning is empty if it has none.

    A mark that is quoted, is a word of a sentence, or is inside JSON is part of the answer.
    """
    if stripped := _STRIPPED.fullmatch(text):
        return stripped[1], stripped[2].lstrip()
    if not (mark := _UNOPENED.search(text)):
        return "", text
    before, after = text[: mark.start()], text[mark.end() :]
    is_quoted = before.count("```") % 2 or (before.endswith(("`", '"', "'")) and after[:1] == before[-1])
    is_word = before.endswith((" ", "(")) and after[:1] in " .,;:?!)"
    if is_quoted or is_word or _OPENING.search(before) or is_object(text):
        return "", text
    return before.strip(), after.lstrip()
