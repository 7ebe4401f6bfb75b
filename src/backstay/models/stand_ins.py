"""The models that `testing.override` has put in place of all others in this process. The last one counts."""

from backstay.core.model import Models

active: dict[object, Models] = {}


def instead_of(models: Models) -> Models:
    """Return the stand-in if there is one, and otherwise the models themselves."""
    return list(active.values())[-1] if active else models
