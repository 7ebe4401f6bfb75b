"""How chat templates mark reasoning inside a reply's text, for servers that pass the marks on."""

import itertools
import re

from backstay.models.sections import Sections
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
    "<|inner_prefix|>": ("<|inner_suffix|>",),
    "<|think|>": ("<|/think|>", "<|end|>"),
    "<|channel>thought": ("<channel|>",),
    "<unused94>thought": ("<unused95>",),
    "<|channel|>analysis<|message|>": ("<|end|>",),
    "<|start|>assistant<|channel|>analysis<|message|>": ("<|end|>",),
}
_ANSWERS = {
    "<|begin_of_solution|>": ("<|end_of_solution|>",),
    "<|begin|>assistant<|content|>": ("<|end|>",),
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

# Any other tag that is named for thinking, such as `<mm:think>`.
_NAME = r"(?:\w{1,16}[:_])?(?:think|thinking|thought|reasoning)"
_OPENING = re.compile(rf"<\|?{_NAME}(?:\|?>|\s)|" + "|".join(map(re.escape, _REASONING)), re.I)
# A template may put the opening mark in the prompt, so that the reply has only one of these.
_CLOSING = re.compile(
    rf"</{_NAME}>|<\|(?:/|end_|end_of_){_NAME}\|>|\[/think\]|\u25c1/think\u25b7|<channel\|>|<\|inner_suffix\|>"
    r"|<\|end\|>(?=<\|start\|>assistant<\|channel\|>final)",
    re.I,
)
# gpt-oss, when the server strips its special tokens.
_STRIPPED = re.compile(r"(?s)analysis(\S.*?)assistantfinal(.*)")
# Granite's marks are plain sentences, so they count only as a pair.
_IN_WORDS = re.compile(r"(?s)\s*+Here(?: is|'s) my thought process:(.*?)Here(?: is|'s) my response:(.*)")
_REST_OF_STRING = re.compile(r'(?:[^"\\\n]++|\\.)*+"\s*[,:}\]]')
_MAX_MENTIONS = 32  # Each check of a mark reads the whole text.


def split_unopened(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer of a text that opens with none of `MARKERS`. The reasoning may be empty.

    A mark that is quoted, is a word of a sentence, or is inside JSON is part of the answer.
    """
    if parts := _split_at_answer(text):
        return parts
    marks = itertools.islice(_CLOSING.finditer(text), _MAX_MENTIONS)
    mark = next((each for each in marks if not _is_mentioned(text[: each.start()], text[each.end() :])), None)
    if mark is None:
        return "", text
    before, after = text[: mark.start()], text[mark.end() :]
    if after.strip() and (opening := _OPENING.match(before.lstrip())) and opening[0].endswith(">"):
        before = before.lstrip()[opening.end() :]
    if _OPENING.search(before) or is_object(text):
        return "", text
    rest = Sections(MARKERS)
    rest.feed(after.lstrip(), last=True)
    return before.strip() + rest.text("reasoning"), rest.text("text")


def _split_at_answer(text: str) -> tuple[str, str] | None:
    """Split a reply that has no closing mark, by where its answer begins."""
    if parts := _STRIPPED.fullmatch(text) or _IN_WORDS.fullmatch(text):
        return parts[1].strip(), parts[2].lstrip()
    reasoning, mark, answer = text.partition("\n[BEGIN FINAL RESPONSE]")
    if mark and not _is_mentioned(reasoning, answer):
        return reasoning.strip(), answer.partition("[END FINAL RESPONSE]")[0].strip()
    return None


def _is_mentioned(before: str, after: str) -> bool:
    """Return whether the mark between these texts is spoken of, and not used."""
    is_fenced = before.count("```") % 2 == 1
    is_quoted = before.endswith(("`", '"', "'")) and after[:1] == before[-1]
    is_in_sentence = before.endswith((" ", "(")) and not before.endswith((". ", "! ", "? "))
    is_word = is_in_sentence and after[:1] in " .,;:?!)"
    return is_fenced or is_quoted or is_word or _is_in_json_string(before, after)


def _is_in_json_string(before: str, after: str) -> bool:
    """Return whether the mark is in a string such as an argument of a call that is written as text."""
    line = re.sub(r"\\.", "", before.rpartition("\n")[2])
    return line.count('"') % 2 == 1 and bool(_REST_OF_STRING.match(after))
