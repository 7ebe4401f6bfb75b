"""Finds the rule that plainly misspells a known tool, agent or argument, and so would silently match nothing.

A name that is merely unknown is legal: it may be an MCP server's tool, or belong to an agent of another runtime.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase

from backstay.core.agent import Agent
from backstay.core.errors import DefinitionError
from backstay.core.tool import Tool
from backstay.guard.rules import Rule, Rules

# In shorter names, one other letter usually makes another word.
_SHORTEST_NAME = 3
_SHORTEST_PREFIX = 5
# The policy is also asked about these, which no agent lists.
_RUNTIME_NAMES = {"undo", "recall", "recall_history"}


def check_spelling(rules: Rules, agents: Iterable[Agent], other_tools: Collection[Tool] = ()) -> None:
    """Raise DefinitionError if a rule misspells one of these agents, their subagents, or a tool or argument."""
    family = [member for agent in agents for member in agent.with_subagents()]
    agent_names = {agent.name for agent in family}
    tools = [*(tool for agent in family for tool in agent.tools), *other_tools]
    tool_names = {name for tool in tools for name in tool.all_names} | _RUNTIME_NAMES
    for rule in rules._rules:
        _check_selector("agent", rule._agent, agent_names)
        if rule._agent and not any(_matches(pattern, agent_names) for pattern in rule._agent):
            continue  # The rule is for another runtime's agent, whose tools are not known here.
        _check_selector("tool", rule._tool, tool_names)
        _check_arguments(rule, tools)


def _check_selector(kind: str, patterns: Collection[str], known: Collection[str]) -> None:
    unmatched = [name for name in sorted(known) if not any(fnmatchcase(name, pattern) for pattern in patterns)]
    for pattern in patterns:
        if _matches(pattern, known):
            continue
        for name in unmatched:
            if _misspells_selector(pattern, name):
                stem = pattern.removesuffix("*")
                raise DefinitionError(
                    f"A rule names the {kind} {pattern!r}, which matches no known {kind}. Did you mean {name!r}? "
                    f"If it is for another {kind} that comes later, write it as the glob "
                    f"'{stem[:-1]}[{stem[-1]}]{pattern[len(stem) :]}'."
                )


def _misspells_selector(pattern: str, name: str) -> bool:
    stem = pattern.removesuffix("*")
    if re.search(r"[*?\[]", stem):
        return False
    if "__" in stem and "__" not in name:  # The tools of an MCP server are named `server__tool`.
        return False
    if stem == pattern:
        return _misspells(pattern, name)
    prefixes = [name[: match.start()] for match in re.finditer(r"[_-]|$", name)]
    return len(stem) >= _SHORTEST_PREFIX and any(_misspells(stem, prefix) for prefix in prefixes)


def _check_arguments(rule: Rule, tools: Collection[Tool]) -> None:
    if not rule._tests:
        return
    selected = [tool for tool in tools if not rule._tool or any(_matches(each, tool.all_names) for each in rule._tool)]
    known = {name for tool in selected for name in _property_names(tool.schema)}
    for dotted in rule._tests:
        for word in dotted.split("."):
            if word in known or dotted in known:
                continue
            for name in sorted(known):
                if _misspells(word, name):
                    raise DefinitionError(
                        f"A rule tests the argument {dotted!r}, but none of its tools has {word!r}. Did you mean "
                        f"{name!r}? If it is for a tool that comes later, name only that tool in the rule."
                    )


def _property_names(schema: object) -> Iterator[str]:
    if isinstance(schema, list):
        for each in schema:
            yield from _property_names(each)
    elif isinstance(schema, dict):
        if isinstance(schema.get("properties"), dict):
            yield from schema["properties"]
        yield from _property_names(list(schema.values()))


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def _misspells(written: str, name: str) -> bool:
    """Return whether they differ only in case and separators, and by one added, lost, changed or swapped letter."""
    first, second = _letters(written), _letters(name)
    if first == second:
        return True
    if min(len(first), len(second)) < 2 or max(len(first), len(second)) < _SHORTEST_NAME:
        return False
    start = _shared_length(first, second)
    end = _shared_length(first[start:][::-1], second[start:][::-1])
    ours, theirs = first[start : len(first) - end], second[start : len(second) - end]
    if any(character.isdigit() for character in ours + theirs):  # `search_v2` is not `search_v1`.
        return False
    if len(ours) == len(theirs) == 1:  # `set_user` is not `get_user`, nor `tool_a` `tool_b`.
        word_starts = {len(_letters(name[: match.end()])) for match in re.finditer(r"^|[_-]", name)}
        return start not in word_starts
    return len(ours + theirs) == 1 or (len(ours) == 2 and ours == theirs[::-1])


def _shared_length(first: str, second: str) -> int:
    """Return how many characters both begin with."""
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length


def _letters(name: str) -> str:
    return re.sub(r"[\s._-]", "", name).lower()
