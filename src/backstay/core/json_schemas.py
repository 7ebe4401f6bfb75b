"""Checks against a stored JSON schema, where there is no Python type. The library is imported on first use."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

_PATTERN_SECONDS = 0.1
# Compiling a pattern writes out each counted repeat, and has no time limit.
_MAX_COMPILED = 1_000_000
_GROUP_REPEAT = re.compile(r"[)}]\s*+\{\s*+(\d{1,12})")
_REPEAT = re.compile(r"\{\s*+(\d{1,12})")


def check_value(schema: dict[str, Any], value: Any) -> None:
    """Raise `ValueError` unless the value fits the schema."""
    from jsonschema import Draft202012Validator
    from referencing import Registry

    # With an empty registry, nothing is fetched.
    _raise_best(Draft202012Validator(schema, registry=Registry()).iter_errors(value))


def check_untrusted(schema: dict[str, Any], value: Any) -> None:
    """Like `check_value`, for another program's schema. Formats are checked too, and patterns have a time limit."""
    from jsonschema import Draft202012Validator, FormatChecker
    from referencing import Registry

    dialect = with_safe_patterns(Draft202012Validator)
    # The first problem ends the check, or each field's pattern could use up its time.
    errors = dialect(schema, registry=Registry(), format_checker=FormatChecker()).iter_errors(value)
    _raise_best(itertools.islice(errors, 1))


def _raise_best(errors: Iterator[Any]) -> None:
    from jsonschema.exceptions import best_match

    if problem := best_match(errors):
        raise ValueError(f"{'.'.join(map(str, problem.path))[:200] or 'JSON'}: {problem.message[-300:]}")


@functools.cache
def with_safe_patterns(dialect: Any) -> Any:
    """Return a validator whose `pattern` check has a time limit and skips a pattern that it cannot compile cheaply.

    A server's pattern must neither hold up the process nor turn the other checks off.
    """
    import regex
    from jsonschema import ValidationError, validators

    def pattern(_: object, wanted: str, value: object, __: object) -> Iterator[ValidationError]:
        try:
            if (
                isinstance(value, str)
                and _is_small(wanted)
                and not regex.search(wanted, value, timeout=_PATTERN_SECONDS)
            ):
                yield ValidationError(f"it does not match {wanted!r}")
        except TimeoutError:
            yield ValidationError(f"it takes too long to check against {wanted!r}")
        except regex.error:
            return

    return validators.extend(dialect, {"pattern": pattern})  # type: ignore[no-untyped-call]


def _is_small(pattern: str) -> bool:
    """Return whether a pattern stays small with its repeats written out, even if each group holds all the others."""
    copies = math.prod(int(count) or 1 for count in _GROUP_REPEAT.findall(pattern))
    return copies * (len(pattern) + sum(map(int, _REPEAT.findall(pattern)))) <= _MAX_COMPILED


def check_schema(schema: dict[str, Any]) -> None:
    """Raise `ValueError` unless this is a JSON schema."""
    from jsonschema import Draft202012Validator

    check_value(Draft202012Validator.META_SCHEMA, schema)
