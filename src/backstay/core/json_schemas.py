"""Checks against a stored JSON schema, where there is no Python type. The library is imported on first use."""

from typing import Any


def check_value(schema: dict[str, Any], value: Any) -> None:
    """Raise `ValueError` unless the value fits the schema."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry

    validator = Draft202012Validator(schema, registry=Registry())  # With an empty registry, nothing is fetched.
    if problem := best_match(validator.iter_errors(value)):
        raise ValueError(f"{'.'.join(map(str, problem.path))[:200] or 'JSON'}: {problem.message[-300:]}")


def check_schema(schema: dict[str, Any]) -> None:
    """Raise `ValueError` unless this is a JSON schema."""
    from jsonschema import Draft202012Validator

    check_value(Draft202012Validator.META_SCHEMA, schema)
