"""A policy written as a list of rules.

An argument fits a pattern, does not, or is in doubt: it is missing, of another type, a list that fits in part, or text
that fits only on one way of reading it. A rule in doubt never loosens the answer. The search goes on, and the stricter
of the two verdicts stands.
"""

import functools
import inspect
import operator
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from typing import Any, TypeAlias, get_args
from urllib.parse import unquote

from backstay.core.caller import Caller
from backstay.core.errors import DefinitionError
from backstay.core.paths import matches_wildcard
from backstay.core.tool import Effect
from backstay.guard.commands import is_simple
from backstay.guard.policy import CallRequest, Verdict

_Names: TypeAlias = str | Sequence[str] | None
_ToolNames: TypeAlias = tuple[str, ...]  # A tool's name and its aliases.
_Fit: TypeAlias = bool | None  # None is doubt.
_Test: TypeAlias = Callable[[Any], _Fit]

_STRICTNESS = ("allow", "ask", "deny")
_FIT_ORDER = (False, None, True)
_COMPARISONS = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}
_COMMAND = r"(?i)(?:^|[._])(?:command|cmd|script|argv)s?$"


class Rule:
    """A verdict on the calls that match every selector and every pattern in `args`.

    A selector is a glob or a list of them. A pattern is a glob, a compiled regex or `{"regex": ...}`, a number, a
    boolean or None, bounds such as `{"gt": 0, "le": 100}`, a function of the value, or a list of alternatives.
    `approvers` are the roles that may decide a matching call, whatever made it ask. With `caller_may_approve`, the
    run's own caller may too. `tool` also matches a tool's aliases.
    """

    def __init__(
        self,
        verdict: Verdict,
        *,
        tool: _Names = None,
        agent: _Names = None,
        role: _Names = None,
        tenant: _Names = None,
        effect: Effect | Sequence[Effect] | None = None,
        args: Mapping[str, Any] | None = None,
        reason: str = "",
        approvers: _Names = None,
        caller_may_approve: bool = False,
    ) -> None:
        self.verdict = _verdict("A rule's verdict", verdict)
        self.reason = reason
        self._tool = _names("tool", tool)
        self._agent = _names("agent", agent)
        self._role = _names("role", role)
        self._tenant = _names("tenant", tenant)
        self._effect = _names("effect", effect)
        self._approvers = _names("approvers", approvers)
        if not set(self._effect) <= set(get_args(Effect)):
            raise DefinitionError(f"A rule's effect cannot be {effect!r}. Choose from {get_args(Effect)}.")
        if not isinstance(reason, str):
            raise DefinitionError(f"A rule's reason cannot be {reason!r:.80}. Give a sentence for the model to read.")
        if self._approvers and verdict == "deny":
            raise DefinitionError('Nobody can approve a denied call. Use "ask", or leave out approvers=.')
        if not isinstance(caller_may_approve, bool):
            raise DefinitionError(f"A rule's caller_may_approve cannot be {caller_may_approve!r:.80}. Give a boolean.")
        if caller_may_approve and verdict == "deny":
            raise DefinitionError('Nobody can approve a denied call. Use "ask", or leave out caller_may_approve=.')
        self.caller_may_approve = caller_may_approve
        args = {} if args is None else args
        if not isinstance(args, Mapping) or not all(isinstance(name, str) and all(name.split(".")) for name in args):
            raise DefinitionError(f'A rule\'s args cannot be {args!r:.80}. Write args={{"path": "docs/*"}}.')
        self._tests = {name: _test(name, pattern) for name, pattern in args.items()}

    def _selects(self, caller: Caller, agent: str, names: _ToolNames, effect: Effect) -> bool:
        return (
            _admits(self._tool, names)
            and _admits(self._agent, [agent])
            and _admits(self._effect, [effect])
            and _admits(self._role, caller.roles)
            and _admits(self._tenant, [caller.tenant] if caller.tenant else [])
        )

    def _doubts(self, arguments: Mapping[str, Any]) -> list[str] | None:
        """Return the names of the arguments that are in doubt, or None if one plainly does not fit."""
        doubts = []
        for name, test in self._tests.items():
            path = name.split(".")
            # A rule for every tool is not about those that have no such argument.
            if self._tool in ((), ("*",)) and path[0] not in arguments and name not in arguments:
                return None
            if (fit := _fit_at(arguments, path, test)) is False:
                return None
            if fit is None:
                doubts.append(name)
        return doubts


class Rules:
    """A policy in which the first rule that matches wins, and `default` answers if none does."""

    def __init__(self, *rules: Rule, default: Verdict = "allow") -> None:
        for rule in rules:
            if not isinstance(rule, Rule):
                raise DefinitionError(f"{rule!r:.80} is not a Rule. Write Rules(Rule(...), ...), or Rules(*a_list).")
        self._rules = (*rules, Rule(_verdict("The default", default)))

    def __call__(self, request: CallRequest) -> tuple[Verdict, str]:
        """Return the verdict on a call, with its reason."""
        matches = _matching(self._rules_for(request), request)
        rule, doubts = max(matches, key=lambda match: (_STRICTNESS.index(match[0].verdict), not match[1]))
        note = f"The rule applies because it may cover this {' and '.join(doubts)}." if doubts else ""
        return rule.verdict, f"{rule.reason} {note}".strip()

    def offers(self, caller: Caller, agent: str, tool: str, effect: Effect) -> bool:
        """Return whether to offer the tool. It is hidden if a call would be denied whatever its arguments."""
        return self._offers(caller, agent, (tool,), effect)

    def _offers(self, caller: Caller, agent: str, names: _ToolNames, effect: Effect) -> bool:
        selected = _selected(self._rules, caller, agent, names, effect)
        # A denial that depends on the arguments settles nothing. The default rule has none, so there is always a first.
        first = next(rule for rule in selected if rule.verdict != "deny" or not rule._tests)
        return first.verdict != "deny"

    def may_decide(self, by: Caller, request: CallRequest) -> bool | None:
        """Return whether this person may decide an approval of the call, or None if no rule says.

        The first matching rule that has approvers answers. Someone of another tenant never may.
        """
        if by.tenant is not None and by.tenant != request.caller.tenant:
            return False
        selected = self._rules_for(request)
        if by.is_same(request.caller) and _lets_caller_approve(selected, request):
            return True
        relevant = _matching([rule for rule in selected if rule._approvers], request)
        return all(_admits(rule._approvers, by.roles) for rule, _ in relevant) if relevant else None

    @property
    def names_approvers(self) -> bool:
        """Whether any rule names its approvers.

        :meta private:
        """
        return any(rule._approvers for rule in self._rules)

    def _may_ask(self, caller: Caller, agent: str, names: _ToolNames, effect: Effect) -> bool:
        return any(rule.verdict == "ask" for rule in _selected(self._rules, caller, agent, names, effect))

    def _rules_for(self, request: CallRequest) -> tuple[Rule, ...]:
        names = (request.tool, *request.aliases)
        return _selected(self._rules, request.caller, request.agent, names, request.effect)


def _lets_caller_approve(rules: Iterable[Rule], request: CallRequest) -> bool:
    """Return whether a rule plainly says so, before any matching rule that asks or that names approvers."""
    relevant = [rule for rule in rules if rule.caller_may_approve or rule._approvers or rule.verdict == "ask"]
    matches = _matching(relevant, request)
    is_plain = any(not doubts for _, doubts in matches)
    return is_plain and all(rule.caller_may_approve for rule, _ in matches)


@functools.lru_cache(1024)
def _selected(
    rules: tuple[Rule, ...], caller: Caller, agent: str, names: _ToolNames, effect: Effect
) -> tuple[Rule, ...]:
    """Return the rules that are about this call, whatever its arguments."""
    return tuple(rule for rule in rules if rule._selects(caller, agent, names, effect))


def _matching(rules: Iterable[Rule], request: CallRequest) -> list[tuple[Rule, list[str]]]:
    """Return the first rule that plainly matches, after the earlier ones that are in doubt, each with its doubts."""
    matches = []
    for rule in rules:
        if (doubts := rule._doubts(request.arguments)) is not None:
            matches.append((rule, doubts))
            if not doubts:
                break
    return matches


def _verdict(label: str, verdict: Verdict) -> Verdict:
    if verdict not in _STRICTNESS:
        raise DefinitionError(f'{label} cannot be {verdict!r:.80}. Use "allow", "ask" or "deny".')
    return verdict


def _names(label: str, given: _Names) -> tuple[str, ...]:
    if given is None:
        return ()
    names = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise DefinitionError(f"A rule's {label} cannot be {given!r:.80}. Give a name or a list of names, as strings.")
    return tuple(map(str, names))


def _admits(globs: tuple[str, ...], names: Sequence[str]) -> bool:
    return not globs or any(matches_wildcard(name, glob) for glob in globs for name in names)


def _fit_at(value: Any, path: list[str], test: _Test) -> _Fit:
    """Return the fit of what is found at a dotted path within the value."""
    if not path:
        return test(value)
    if isinstance(value, list | tuple):
        return _fit_of_all(value, lambda item: _fit_at(item, path, test))
    if not isinstance(value, Mapping):
        return None
    ways = [_fit_at(value[path[0]], path[1:], test)] if path[0] in value else []
    if len(path) > 1 and ".".join(path) in value:
        ways.append(test(value[".".join(path)]))
    return ways[0] if len(set(ways)) == 1 else None


def _fit_of_all(value: Any, test: _Test) -> _Fit:
    """Return the fit of a value, or that of a list's items. It is in doubt if they differ."""
    if not isinstance(value, list | tuple):
        return test(value)
    fits = {test(item) for item in value} or {False}
    return fits.pop() if len(fits) == 1 else None


def _test(name: str, pattern: Any) -> _Test:
    """Return the function that tests a value of the argument `name` against a pattern."""
    if isinstance(pattern, list | tuple | set | frozenset) and pattern:
        tests = [_test(name, alternative) for alternative in pattern]

        def best_fit(value: Any) -> _Fit:
            return max((test(value) for test in tests), key=_FIT_ORDER.index)

        if re.search(_COMMAND, name):  # A list is then the words of one command, and not several values.
            return best_fit
        return lambda value: _fit_of_all(value, best_fit)
    if isinstance(pattern, Mapping) and set(pattern) == {"regex"}:
        try:
            pattern = re.compile(pattern["regex"])
        except (re.error, TypeError) as error:
            raise DefinitionError(f"The regex for {name!r} is not valid: {error}. Correct it.") from None
    if isinstance(pattern, str) or (isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str)):
        if re.search(_COMMAND, name):
            return lambda value: _text_fit(pattern, _command_line(value), command=True)
        return lambda value: _fit_of_all(value, lambda item: _text_fit(pattern, item, command=False))
    if pattern is None:
        return lambda value: value is None
    if isinstance(pattern, bool):
        return lambda value: _fit_of_all(value, lambda item: item is pattern if isinstance(item, bool) else None)
    if callable(pattern) and not inspect.iscoroutinefunction(pattern):
        return lambda value: None if inspect.isawaitable(answer := pattern(value)) else bool(answer)
    bounds = pattern if isinstance(pattern, Mapping) else {"ge": pattern, "le": pattern}
    limits = []
    for comparison, bound in bounds.items():
        if comparison in _COMPARISONS and (number := _number(bound)) is not None:
            limits.append((_COMPARISONS[comparison], number))
    if not limits or len(limits) < len(bounds):
        raise DefinitionError(
            f"{pattern!r:.80} is no pattern for {name!r}. Use a glob, a regex, a number, a boolean, None, a plain "
            'function, a list of these, or bounds from gt, ge, lt and le, as in {"le": 100}. '
            f'Reach a nested value by a dotted name, as in "{name}.id".'
        )

    def within(value: Any) -> _Fit:
        number = _number(value)
        return None if number is None else all(compare(number, limit) for compare, limit in limits)

    return lambda value: _fit_of_all(value, within)


def _command_line(value: object) -> object:
    return shlex.join(map(str, value)) if isinstance(value, list) else value


def _number(value: object) -> Decimal | None:
    """Return the value as a finite number, or None. Strings count, since that is how JSON carries a Decimal."""
    try:
        number = Decimal(str(value)) if isinstance(value, int | float | str | Decimal) else None
    except InvalidOperation:
        return None
    return number if number is not None and number.is_finite() else None


def _text_fit(pattern: str | re.Pattern[str], value: object, command: bool) -> _Fit:
    """Return the fit of a text. It is in doubt if another reading, as a path or a command, would change the answer."""
    if not isinstance(value, str):
        return None
    if pattern in (value, "*"):
        return True
    glob = pattern if isinstance(pattern, str) else ""
    decoded = unquote(value).replace("\\", "/")
    has_parent_step = re.search(r"""(?:^|[/\s='"])\.\.(?:$|[/\s'";?#])""", re.sub("['\"]", "", decoded))
    matches = fnmatchcase(value, glob) if isinstance(pattern, str) else pattern.fullmatch(value)
    if matches:
        # A pattern with a space in it may be meant for a command, whatever the argument is called.
        plain = is_simple(value) if command or " " in glob else value.isprintable()
        return True if plain and not has_parent_step and _same_address(glob, value) else None
    if has_parent_step and not command and "/" in (pattern if isinstance(pattern, str) else pattern.pattern):
        return None
    words = " ".join(re.sub(r"[;&|()`<>{}]", " ", re.sub(r"""['"\\]""", "", value)).split())
    if not isinstance(pattern, str):
        return None if pattern.search(value) or (command and pattern.search(words)) else False
    if command:
        return None if fnmatchcase(f" {words} ".lower(), f"*[ /]{glob.lower().removesuffix(' *')} *") else False
    path = posixpath.normpath(re.sub("/+", "/", decoded))
    readings = {decoded, path, f"{path}/", f"./{path}", *value.splitlines(), *re.split(r"[\s,;<>]+", value)}
    return None if any(fnmatchcase(reading.strip().lower(), glob.lower()) for reading in readings) else False


def _same_address(glob: str, value: str) -> bool:
    """Return False if a wildcard in the glob's host or mailbox has swallowed another whole address."""
    if "://" not in glob:
        return "@" not in glob or (value.count("@") == glob.count("@") and not re.search(r"[,;\s]", value))
    wanted, host = glob.partition("://")[2].split("/")[0], re.split(r"[/?#\\]", value.partition("://")[2])[0]
    return fnmatchcase(host, wanted) and host.count("@") == wanted.count("@")
