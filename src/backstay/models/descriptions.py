"""Converts a run's own `model=` to JSON that is safe to store, and back again."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from backstay.core.endpoint import Endpoint
from backstay.core.errors import DefinitionError
from backstay.core.model import Model, Models, Price
from backstay.models.endpoints import chain

_DEFAULTS = vars(Model("provider:name")) | {"name": None}
_SECRET_OPTION = re.compile(r'(api[_-]?key|authorization|[_"]token|secret|password|credentials?|headers)":', re.I)


def describe(models: Models) -> list[dict[str, Any]]:
    """Return, for each model, the settings that differ from the defaults.

    Settings that may hold a secret are left out, and are named under `withheld`.
    """
    return [_describe(Model(link) if isinstance(link, str) else link) for link in chain(models)]


def _describe(model: Model | Endpoint) -> dict[str, Any]:
    if not isinstance(model, Model):
        return {"name": model.name, "withheld": ["endpoint"]}
    settings = {name: value for name, value in vars(model).items() if value != _DEFAULTS[name]}
    withheld = [name for name in ("api_key", "headers", "via") if settings.pop(name, None) is not None]
    if model.price:
        settings["price"] = {name: rate for name, rate in vars(model.price).items() if rate is not None}
    if model.options:
        settings["options"] = json.loads(options := json.dumps(dict(model.options)))
        if _SECRET_OPTION.search(options):
            del settings["options"]
            withheld.append("options")
    url = urlsplit(model.base_url or "")
    if "@" in url.netloc or not re.fullmatch(r"(api-version=[\w-]+)?", url.query):
        settings["base_url"] = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        withheld.append("base_url")
    return settings | {"withheld": withheld} if withheld else settings


def revive(description: Sequence[Mapping[str, Any]]) -> Models | None:
    """Return the models that `describe` described, or None if anything was withheld or is not understood."""
    if any("withheld" in settings for settings in description):
        return None
    try:
        return [_revive(**settings) for settings in description] or None
    except (TypeError, DefinitionError):
        return None


def _revive(price: Mapping[str, float] | None = None, **settings: Any) -> Model:
    return Model(price=Price(**price) if price else None, **settings)
