"""What `backstay.toml` may hold, and how one such file is read. Every error names the key, the cause and the fix.

Building the models takes time, so this module is imported only when there is a file to read.
"""

import functools
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from backstay import DefinitionError
from backstay.cli.config.files import Data, read_text
from backstay.text import nearest
from backstay.types import Mode, Per, Verdict, Window

T = TypeVar("T")
ToolName: TypeAlias = Literal[
    "ls",
    "read_file",
    "write_file",
    "edit_file",
    "glob",
    "grep",
    "execute",
    "reveal_secrets",
    "update_plan",
    "explore",
    "fetch",
    "ask_user",
    "mcp",
]

# The tools that a rule can name: those that `tools` can list, and those of memory and skills.
RULE_TOOLS = (
    *(name for name in get_args(ToolName) if name != "mcp"),
    *("command_output", "stop_command", "fetch_private"),
    *("recall", "remember", "search_memory", "forget", "load_skill", "read_skill_file"),
)
# Hints for invalid TOML, by a pattern that suggests that the text was pasted from a web page or a chat.
_PASTE_HINTS = {"= *[“”‘’]": " Use plain quotes, not curly ones.", "^```": " Remove the lines with ```."}
# What a value must be, by the type of pydantic's error.
_EXPECTED = {
    "string_type": "text in quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "dict_type": "a table",
    "model_type": "a table",
}


def _normalize(word: str) -> str:
    """Return the form in which keys and choices are compared, so that "Read Only" matches "read-only"."""
    return re.sub(r"[- ]", "_", word.strip().lower())


def _mistake(problem: str, key: str | None = None) -> PydanticCustomError:
    """Return an error about the value that is being validated or, if `key` is given, about that key of it."""
    return PydanticCustomError("setting", "{problem}", {"problem": problem, "key": key})


def _match_choice(choices: tuple[str, ...], value: Any) -> str:
    for choice in choices:
        if isinstance(value, str) and _normalize(value) == _normalize(choice):
            return choice
    raise _mistake(f"must be one of {', '.join(choices)}, not {value!r:.40}.{nearest(str(value), choices)}")


def _choice_schema(literal: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    match_choice = functools.partial(_match_choice, get_args(literal))
    return core_schema.no_info_before_validator_function(match_choice, handler(literal))


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _keep_whole_numbers(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate a number, and return it as it was written. Trust records hash the settings, and 5 is not 5.0 there."""
    validate(value)
    return value


# One of a `Literal`'s words, in any case and with spaces, hyphens or underscores.
Choice: TypeAlias = Annotated[T, GetPydanticSchema(_choice_schema)]
OneOrMore: TypeAlias = Annotated[list[T], BeforeValidator(_as_list)]
Number: TypeAlias = Annotated[float, WrapValidator(_keep_whole_numbers)]


class _Table(BaseModel):
    """A TOML table. Every key is optional, and the library's own default applies to one that is left out."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        matched: Data = {}
        for key, value in given.items():
            name = _normalize(key)
            if name not in cls.model_fields:
                raise _mistake(f"is no setting.{_unknown_key_hint(name, cls)}", key=key)
            if name in matched:
                raise _mistake("is given twice. Keep one.", key=key)
            matched[name] = value
        return matched


class _CostTable(_Table):
    usd: Number | None = None
    tokens: int | None = None


class _BudgetTable(_CostTable):
    steps: int | None = None
    tool_calls: int | None = None
    seconds: Number | None = None


class _LimitTable(_CostTable):
    per: Choice[Per] | None = None
    window: Choice[Window] | None = None
    tz: str | None = None


class _PriceTable(_Table):
    input: Number | None = None
    output: Number | None = None
    cache_read: Number | None = None
    cache_write: Number | None = None


class _ProfileTable(_Table):
    name: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    context_tokens: int | None = None
    max_output_tokens: int | None = None
    retries: int | None = None
    max_concurrent_requests: int | None = None
    temperature: Number | None = None
    timeout: Number | None = None
    price: _PriceTable | None = None
    reasoning: Choice[Literal["off", "low", "medium", "high"]] | None = None
    tools: Choice[Literal["native", "text"]] | None = None
    stream: bool | None = None
    headers: dict[str, str] | None = None
    options: Data | None = None


class _AgentTable(_Table):
    model: OneOrMore[str] | None = None
    instructions: str | None = None
    tools: OneOrMore[Choice[ToolName]] | None = None
    approval: Choice[Mode] | None = None
    budget: _BudgetTable | None = None
    memory: bool | None = None


class _SandboxTable(_Table):
    backend: Choice[Literal["bubblewrap", "docker", "podman", "local"]] | None = None
    read: OneOrMore[str] | None = None
    write: OneOrMore[str] | None = None
    env: OneOrMore[str] | None = None
    network: bool | None = None
    write_git: bool | None = None
    memory: str | None = None
    image: str | None = None
    processes: int | None = None


class _UndoTable(_Table):
    files: bool | None = None
    snapshots: bool | None = None
    max_file_bytes: int | None = None
    max_files: int | None = None
    max_tree_bytes: int | None = None
    keep_days: Number | None = None
    bulky: OneOrMore[str] | None = None


class _LearningTable(_Table):
    model: str | None = None
    cases: str | None = None
    per_day: int | None = None
    repeats: int | None = None
    questions: Choice[Literal["auto", "whole", "stepwise"]] | None = None
    unreviewed: OneOrMore[Choice[Literal["handwritten", "tool-output", "scripts", "allowed-tools"]]] | None = None
    budget: _CostTable | None = None


class _RuleTable(_Table):
    verdict: Choice[Verdict] | None = None
    tool: OneOrMore[str] | None = None
    effect: OneOrMore[str] | None = None
    args: Data | None = None
    reason: str | None = None


class _SettingsFile(_AgentTable):
    """The whole file. Its top level holds the settings of the built-in agent."""

    models: dict[str, _ProfileTable] | None = None
    agents: dict[str, _AgentTable] | None = None
    sandbox: _SandboxTable | None = None
    undo: _UndoTable | None = None
    learning: _LearningTable | None = None
    limits: OneOrMore[_LimitTable] | None = None
    rules: OneOrMore[_RuleTable] | None = None


def read(path: Path) -> Data:
    """Validate a settings file. Return the settings that it gives, with paths resolved from the file's folder."""
    text = read_text(path)
    try:
        written = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hints = "".join(hint for pattern, hint in _PASTE_HINTS.items() if re.search(pattern, text, re.MULTILINE))
        raise DefinitionError(f"{path} is not valid TOML: {error}.{hints}") from None
    try:
        settings = _SettingsFile.model_validate(written)
    except ValidationError as error:
        raise DefinitionError(f"{path}: {_explain(error.errors()[0], written)}") from None

    def resolve(relative: str) -> str:
        return os.path.normpath(path.parent / os.path.expanduser(relative))

    if settings.sandbox and settings.sandbox.read:
        settings.sandbox.read = [resolve(each) for each in settings.sandbox.read]
    if settings.sandbox and settings.sandbox.write:
        settings.sandbox.write = [resolve(each) for each in settings.sandbox.write]
    if settings.learning and settings.learning.cases:
        settings.learning.cases = resolve(settings.learning.cases)
    return _in_file_order(settings.model_dump(exclude_unset=True), written)


def _in_file_order(validated: Data, written: Data) -> Data:
    """Return the validated table with its keys in the order of the file, which is how messages list them."""
    ordered = {}
    for key, value in written.items():
        name = key if key in validated else _normalize(key)
        is_table = isinstance(validated[name], dict)
        ordered[name] = _in_file_order(validated[name], value) if is_table else validated[name]
    return ordered


def _explain(error: ErrorDetails, written: Data) -> str:
    """Return a sentence that names the key as the file spells it, and says what is wrong with it."""
    key = _key_as_written(error["loc"], written)
    if error["type"] == "setting":
        if error["ctx"]["key"] is not None:
            key += f".{error['ctx']['key']}"
        problem = error["ctx"]["problem"]
    elif error["type"] in _EXPECTED:
        problem = f"must be {_EXPECTED[error['type']]}, not {error['input']!r:.40}."
    else:
        problem = f"is not valid: {error['msg']}."
    return f"{key.removeprefix('.')} {problem}"


def _key_as_written(location: tuple[int | str, ...], written: Any) -> str:
    """Return a path such as `.agents.a.tools[2]`. Items count from 1, and one that is in no list has no number."""
    key = ""
    for part in location:
        if isinstance(part, str):
            spelling = part if part in written else next(each for each in written if _normalize(each) == part)
            key += f".{spelling}"
            written = written[spelling]
        elif isinstance(written, list):
            key += f"[{part + 1}]"
            written = written[part]
    return key


def _unknown_key_hint(name: str, table: type[_Table]) -> str:
    """Return a sentence that says where the key belongs, else the nearest name, else every name of the table."""
    if name == "api_key":
        return " A key does not belong in this file. Name the variable that holds it, with api_key_env."
    if name in _SettingsFile.model_fields:
        return " It belongs in the top of the file, before any table."
    for table_name, field in _SettingsFile.model_fields.items():
        kind = get_args(field.annotation)[0]
        if isinstance(kind, type) and issubclass(kind, _Table) and name in kind.model_fields:
            return f" It belongs in [{table_name}]."
    return nearest(name, table.model_fields) or f" The settings here are {', '.join(table.model_fields)}."
