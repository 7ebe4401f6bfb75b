"""The cases that an agent is evaluated on, and how they are read from files."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from backstay.core.caller import Caller, caller_of
from backstay.core.errors import InvalidInput
from backstay.core.messages import AssistantMessage, Content, Message, Text, UserMessage, stored_json
from backstay.core.names import check_label, nearest
from backstay.core.text import text_of
from backstay.engine import history

MAX_CASES = 10_000
MAX_BYTES = 32 * 2**20
_MAX_YAML = 2 * 2**20  # it is slow to read
# A table's header is looked for after up to this many rows of titles, and within this many characters.
_TITLE_ROWS = 20
_HEAD = 2**16
_CHAT_AS_JSON = re.compile(r'\[\s*\{\s*"(?:role|content)"\s*:')
_ALIASES = {
    **dict.fromkeys(("input", "question", "task", "messages"), "prompt"),
    **dict.fromkeys(("answer", "expected_answer", "expected_output", "target", "ideal"), "expected"),
    "name": "id",
    "run_id": "run",
}


@dataclass(frozen=True)
class ToolCall:
    """A tool call and its result. In a case, one with no `arguments` answers any call of its tool."""

    tool: str
    arguments: Mapping[str, Any] | None = None
    result: Any = ""
    failed: bool = False
    # These are set for a call from a past run: its result with any images, whether it only read, and whether it
    # changed files, which replaying its result cannot do. Their names are hashed into the keys of stored trials.
    _parts: tuple[Content, ...] | None = field(default=None, repr=False, compare=False)
    _only_read: bool = field(default=True, repr=False, compare=False)
    _changed_files: bool = field(default=False, repr=False, compare=False)
    # The run's context before and after, as JSON, if the call changed it.
    _context_change: tuple[str, str] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Case:
    """One task to try an agent on.

    Args:
        prompt: What the agent is asked. Chat messages in its place are split into the prompt and the history.
        expected: Whatever the scorers compare its answer with.
        id: Its name in reports. By default its number, or its `run`.
        files: A folder, or texts by path, that the sandbox starts with. By default the sandbox's own files.
        context: The run's context.
        caller: Who the run acts for.
        history: The conversation before the prompt, as for `create_thread`.
        calls: The results that outside tools give.
        run: A past run to do again. It brings its own prompt, files, context, caller, history and calls.
    """

    prompt: str = ""
    expected: Any = None
    _: KW_ONLY
    id: str = ""
    files: str | os.PathLike[str] | Mapping[str, str] | None = None
    context: Any = None
    caller: Caller | str | None = None
    history: Sequence[Message | Mapping[str, Any]] = ()
    calls: Sequence[ToolCall] = ()
    run: str | None = None
    # The file that it was read from, which trials must not see.
    _source: Path | None = field(default=None, repr=False, compare=False)


Cases: TypeAlias = str | os.PathLike[str] | Iterable[Case | Mapping[str, Any] | str]
_FIELDS = [each.name for each in dataclasses.fields(Case) if not each.name.startswith("_")]


def as_cases(given: Cases, base: Path = Path()) -> list[Case]:
    """Return the given cases, checked and each with a unique id. Relative folders are resolved from `base`."""
    if isinstance(given, str | os.PathLike):
        return read_cases(given)
    cases: dict[str, Case] = {}
    many = isinstance(given, Iterable) and not isinstance(given, Mapping)
    for number, item in enumerate(given if many else [given], 1):
        if number > MAX_CASES:
            raise InvalidInput(f"There are over {MAX_CASES:,} cases, which is the limit. Split them.")
        try:
            case = _checked(item if isinstance(item, Case) else _from_data(item), number, base)
        except (InvalidInput, TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"Case {number} cannot be used. {error}") from None
        if cases.setdefault(case.id, case) is not case:
            raise InvalidInput(f"Two cases have the id {case.id!r}. Give each its own.")
    return list(cases.values())


def read_cases(path: str | os.PathLike[str]) -> list[Case]:
    """Return the cases in a JSON Lines, JSON, YAML, CSV or TSV file, in any of the usual encodings."""
    file = Path(path).expanduser()
    parse = _PARSERS.get(file.suffix.lower())
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_BYTES + 1)
        if parse is None:
            raise ValueError(f"Its name must end in one of {', '.join(_PARSERS)}.")
        if len(data) > MAX_BYTES or (text := text_of(data)) is None:
            raise ValueError("It must be text, of at most 32 MiB.")
        items = parse(text)
        if not (cases := as_cases(items, file.parent)):
            raise ValueError("It has none. A case is a prompt, and perhaps what is expected.")
    except OSError as error:
        raise InvalidInput(f"The cases in {file} cannot be read: {error.strerror}. Check the path.") from None
    except (InvalidInput, ValueError, csv.Error, RecursionError) as error:
        raise InvalidInput(f"The cases in {file} cannot be read. {error}") from None
    source = file.resolve()
    return [dataclasses.replace(case, _source=source) for case in cases]


def _from_data(item: object) -> Case:
    if isinstance(item, str):
        return Case(item)
    if not isinstance(item, Mapping):
        raise ValueError(f"Give a prompt, or a mapping with prompt and expected, not {item!r:.40}.")
    given = {_field_name(name): value for name, value in item.items() if value not in (None, "")}
    for name in given.keys() - {*_FIELDS, *_ALIASES}:  # others are people's own notes
        if name[:4] in {each[:4] for each in _FIELDS} and (hint := nearest(name, {*_FIELDS} - given.keys())):
            raise ValueError(f"{name!r} is no part of a case.{hint}")
    values = {_ALIASES[name]: given[name] for name in reversed(_ALIASES) if name in given}
    values |= {name: given[name] for name in _FIELDS if name in given}
    if isinstance(who := values.get("caller"), Mapping):
        values["caller"] = Caller(**who)
    values |= {name: str(values[name]) for name in ("id", "prompt") if type(values.get(name)) is int}
    return Case(**values)


def _field_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _with_chat_split(case: Case, messages: Sequence[Any]) -> Case:
    """Return a case whose prompt was given as chat messages, with the user's last as its prompt.

    Those before it are the history. An assistant's reply after it is what is expected, unless the case says that.
    """
    chat = [each for each in history.imported(messages) if each.parts]
    expected = case.expected
    if chat and isinstance(chat[-1], AssistantMessage) and not chat[-1].calls and expected is None:
        expected = chat.pop().text
    if not chat or not isinstance(chat[-1], UserMessage):
        raise ValueError("Its messages must end with the user's, or with one reply to that in place of expected.")
    texts = [part.text for part in chat[-1].parts if isinstance(part, Text)]
    if len(texts) < len(chat[-1].parts):
        raise ValueError("Its last user message must be text alone. Put a picture in an earlier message, or in files.")
    if case.history and len(chat) > 1:
        raise ValueError("It has earlier messages both in its prompt and in history. Put them in one of the two.")
    prompt = "\n".join(texts)
    return dataclasses.replace(case, prompt=prompt, expected=expected, history=case.history or tuple(chat[:-1]))


def _checked(case: Case, number: int, base: Path) -> Case:
    given: object = case.prompt
    if isinstance(given, list | tuple) and given:
        case = _with_chat_split(case, given)
    own = (case.prompt, case.files, case.context, case.caller, case.history)
    if case.run is not None and (any(own) or not isinstance(case.run, str)):
        raise ValueError("A past run is given by its id, with no prompt, files, context, caller or history.")
    if case.run is None and not (isinstance(case.prompt, str) and case.prompt.strip()):
        raise ValueError("It needs a prompt, as text, or a past run's id as run.")
    files = case.files
    if isinstance(files, Mapping):
        for name, text in files.items():
            if not (parts := PurePosixPath(name).parts) or name[0] == "/" or ".." in parts or not isinstance(text, str):
                raise ValueError(f"files takes texts, by paths that stay inside the folder, but has {name!r:.80}.")
    elif files is not None and not (files := (base / Path(files).expanduser()).absolute()).is_dir():
        raise ValueError(f"Its files, {files}, are no folder. Check the path.")
    calls = [ToolCall(**each) if isinstance(each, Mapping) else each for each in case.calls]
    if not all(isinstance(each, ToolCall) and isinstance(each.arguments, Mapping | None) for each in calls):
        raise ValueError("calls takes a list of mappings, each with a tool, its arguments and its result.")
    stored_json("The expected answer", case.expected)
    name = check_label("Its id", case.id or case.run or str(number))
    caller = None if case.caller is None else caller_of(case.caller)
    return dataclasses.replace(case, id=name, files=files, calls=tuple(calls), caller=caller)


def _repeated(names: Iterable[str]) -> str | None:
    """Return a part of a case that is named twice, since only one of its values would count."""
    counts = collections.Counter(name for name in names if name in _FIELDS or name in _ALIASES)
    return next((name for name, count in counts.items() if count > 1), None)


def _items_of(document: Any) -> list[Any]:
    """Return the cases in a document, which is a list of them, a mapping with "cases", or a single case."""
    if isinstance(document, dict):
        document = next((value for name, value in document.items() if _field_name(name) == "cases"), document)
    if isinstance(document, list):
        return document
    return [document] if document else []


def _parse_json(text: str) -> Iterator[Any]:
    """Yield the cases in one JSON value or many, however they are spread over lines."""
    decoder = json.JSONDecoder()
    space = re.compile(r"[\s,\ufeff]*")
    at = 0
    text = re.sub(r"(?m)^[ \t]*(?:#|//).*", "", text)
    while (gap := space.match(text, at)) and gap.end() < len(text):
        document, at = decoder.raw_decode(text, gap.end())
        yield from _items_of(document)


def _parse_yaml(text: str) -> Iterator[Any]:
    import yaml

    if len(text) > _MAX_YAML:
        raise ValueError("It is over 2 MiB, which is the limit for YAML. Save it as JSON Lines.")

    @functools.cache
    def size(node: yaml.Node) -> int:
        """Return a node's size with its aliases expanded. On the way, check each case and mark its text fields."""
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1
        pairs = node.value if isinstance(node, yaml.MappingNode) else ([each] for each in node.value)
        is_case = node in tops and isinstance(node, yaml.MappingNode)
        if is_case and (twice := _repeated(_field_name(key.value) for key, _ in node.value)):
            raise ValueError(f"The case at line {node.start_mark.line + 1} has {twice} twice. Start each with a dash.")
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            # YAML would read an answer such as no, 007 or 1:30 as something else.
            is_text = _ALIASES.get(name := _field_name(key.value), name) in ("prompt", "expected", "id", "run")
            if is_text and node in tops and isinstance(value, yaml.ScalarNode) and not value.tag.endswith(":null"):
                value.tag = "tag:yaml.org,2002:str"
        return 1 + sum(size(each) for pair in pairs for each in pair)

    try:
        for top in yaml.compose_all(text, yaml.SafeLoader):
            lists = [value for _, value in top.value] if isinstance(top, yaml.MappingNode) else [top]
            tops = {top, *(each for found in lists if isinstance(found, yaml.SequenceNode) for each in found.value)}
            if size(top) > MAX_BYTES:
                raise ValueError("With its aliases written out, it is over 32 MiB.")
            try:
                document = yaml.SafeLoader("").construct_document(top)
            except (LookupError, AttributeError):
                raise ValueError("A value does not fit its tag, such as !!int. Fix it, or remove the tag.") from None
            yield from _items_of(document)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _parse_table(text: str) -> Iterator[Any]:
    """Yield the rows of a CSV or TSV file, finding its header and its delimiter."""
    reader, head = functools.partial(csv.reader, skipinitialspace=True), text[:_HEAD]
    headers = [
        (index, -len(row), delimiter)
        for delimiter in ",;\t"
        for index, row in enumerate(itertools.islice(reader(io.StringIO(head), delimiter=delimiter), _TITLE_ROWS + 1))
        if {"prompt", "run"} & {_ALIASES.get(name, name) for name in map(_field_name, row)}
    ]
    if not headers:
        raise ValueError("Give it a first row that names the columns, one of them prompt or run.")
    index, _, delimiter = min(headers)
    # A row is added at the end: if it does not come back alone, an open quote has swallowed all that follows it.
    rows = reader(io.StringIO(f"{text}\n\0"), delimiter=delimiter)
    names = [_field_name(name) for name in next(itertools.islice(rows, index, None))]
    if name := _repeated(names):
        raise ValueError(f"It has two columns named {name}. Rename one.")
    for row in filter(lambda row: row != ["\0"] and "".join(row).strip(), rows):
        if row[-1].endswith("\0"):
            raise ValueError(
                f"The quote before {row[-1]!r:.40} is never closed. Close it, or write it twice in quotes."
            )
        if "".join(row[len(names) :]).strip():
            raise ValueError(f"Line {rows.line_num} has more cells than the header. Put a cell with commas in quotes.")
        cells = {name: cell.strip() for name, cell in zip(names, row, strict=False)}
        nested = [name for name in ("context", "files", "history", "calls") if cells.get(name, "")[:1] in ("[", "{")]
        nested += [
            name for name, cell in cells.items() if _ALIASES.get(name, name) == "prompt" and _CHAT_AS_JSON.match(cell)
        ]
        yield cells | {name: json.loads(cells[name]) for name in nested}


_PARSERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _parse_json),
    **dict.fromkeys((".yaml", ".yml"), _parse_yaml),
    **dict.fromkeys((".csv", ".tsv"), _parse_table),
}
