"""Stored agents as a feature: a runtime with a catalog can drive their runs."""

from backstay.agents.catalog import Catalog
from backstay.agents.history import erase_editor
from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.engine.settings import Settings


def register(engine: Engine) -> None:
    engine.extensions.stored_agents = catalog_of(engine.settings)
    engine.extensions.erase_hooks.append(erase_editor)


def catalog_of(settings: Settings) -> Catalog | None:
    """Return the runtime's catalog, if it has one."""
    catalog: Catalog | None = settings.feature_options["catalog"]
    return catalog


FEATURE = Feature(register)
