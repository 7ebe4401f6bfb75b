"""Checks against a stored JSON schema, where there is no Python type. The library is imported on first use."""

import functools
from collections.abc import Iterator
from typing import Any

_PATTERN_SECONDS = 0.1


def check_value(schema: dict[str, Any], value: Any) -> None:
    """Raise `ValueError` unless the value fits the schema."""
    from jsonschema import Draft202012Validator
    from referencing import Registry

    _check(Draft202012Validator(schema, registry=Registry()), value)  # With an empty registry, nothing is fetched.


def check_untrusted(schema: dict[str, Any], value: Any) -> None:
    """Like `check_value`, for another program's schema. Formats are checked too, and patterns have a time limit."""
    from jsonschema import Draft202012Validator, FormatChecker
    from referencing import Registry

    dialect = with_safe_patterns(Draft202012Validator)
    _check(dialect(schema, registry=Registry(), format_checker=FormatChecker()), value)


def _check(validator: Any, value: Any) -> None:
    from jsonschema.exceptions import best_match

    if problem := best_match(validator.iter_errors(value)):
        raise ValueError(f"{'.'.join(map(str, problem.path))[:200] or 'JSON'}: {problem.message[-300:]}")


@functools.cache
def with_safe_patterns(dialect: Any) -> Any:
    """Return a validator whose `pattern` check has a time limit and skips a pattern that it cannot compile.

    A server's pattern must neither hold up the process nor turn the other checks off.
    """
    import regex
    from jsonschema import ValidationError, validators

    def pattern(_: object, wanted: str, value: object, __: object) -> Iterator[ValidationError]:
        try:
            if isinstance(value, str) and not regex.search(wanted, value, timeout=_PATTERN_SECONDS):
                yield ValidationError(f"it does not match {wanted!r}")
        except TimeoutError:
            yield ValidationError(f"it takes too long to check against {wanted!r}")
        except regex.error:
            return

    return validators.extend(dialect, {"pattern": pattern})  # type: ignore[no-untyped-call]


def check_schema(schema: dict[str, Any]) -> None:
    """Raise `ValueError` unless this is a JSON schema."""
    from jsonschema import Draft202012Validator

    check_value(Draft202012Validator.META_SCHEMA, schema)
