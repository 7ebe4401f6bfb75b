"""Finds a runtime's `Learning` without importing it, since most programs have none."""

from typing import TYPE_CHECKING

from backstay.engine.settings import Settings

if TYPE_CHECKING:
    from backstay.learning.settings import Learning


def learning_of(settings: Settings) -> "Learning | None":
    """Return the runtime's settings for learning, or None if it is switched off."""
    learning: Learning | None = settings.feature_options["learning"]
    return learning
