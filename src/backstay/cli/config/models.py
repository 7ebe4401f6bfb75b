"""Which model a command uses: from its options, from a profile, or as it was stored with the run."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from backstay.cli.options import ModelOptions
from backstay.core.endpoint import Endpoint
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.core.model import Model, Models, Price
from backstay.core.names import nearest
from backstay.models import describe, revive
from backstay.models.endpoints import chain
from backstay.models.keys import origin
from backstay.models.providers import locate


def links(models: Models) -> list[Model | Endpoint]:
    return [Model(link) if isinstance(link, str) else link for link in chain(models)]


def named(name: str, profiles: Mapping[str, Models]) -> Models:
    if name not in profiles and ":" not in name:
        raise DefinitionError(
            f"{name!r} is no profile of a trusted backstay.toml.{nearest(name, profiles)} "
            "Name a profile, or a model as provider:name, as in anthropic:claude-sonnet-5-5."
        )
    return profiles.get(name, name)


def chosen(options: ModelOptions, profiles: Mapping[str, Models], otherwise: Models) -> Models | None:
    """None if no option was given. Without `--model`, the other options adjust `otherwise`."""
    changes: dict[str, Any] = {name: value for name, value in vars(options).items() if value is not None}
    if not changes:
        return None
    base = links(named(changes.pop("model"), profiles) if "model" in changes else otherwise)
    if "price" in changes:
        changes["price"] = _price(changes["price"])
    models = [_adjusted(link, changes) for link in base if isinstance(link, Model)]
    if len(models) < len(base):
        raise InvalidInput("The agent's own model has no such settings. Name another with --model.")
    return models


def _adjusted(model: Model, changes: Mapping[str, Any]) -> Model:
    """Apply the options. A key and headers were given for one server, and do not follow `--base-url` to another."""
    adjusted = dataclasses.replace(model, **changes)
    if "base_url" not in changes or not (model.api_key or model.headers):
        return adjusted
    if origin(locate(adjusted).url) == origin(locate(model).url):
        return adjusted
    return dataclasses.replace(adjusted, api_key="" if model.api_key == "" else None, headers={})


def restored(description: list[dict[str, Any]], known: Iterable[Models]) -> Models | None:
    """A run's model. Keys and headers are not stored, so they come from a known model of that name and address."""
    candidates = [link for models in known for link in links(models) if isinstance(link, Model)]
    found = []
    for settings in map(dict, description):
        settings.pop("profile", None)
        withheld, place = settings.pop("withheld", ()), (settings["name"], settings.get("base_url"))
        same = [each for each in candidates if (each.name, describe(each)[0].get("base_url")) == place]
        same = [each for each in same if describe(each)[0].get("withheld") == withheld]
        secrets = [{name: getattr(each, name) for name in withheld} for each in same]
        if (withheld and not secrets) or any(each != secrets[0] for each in secrets):
            return None
        if not (model := revive([settings])) or not isinstance(link := links(model)[0], Model):
            return None
        found.append(dataclasses.replace(link, **secrets[0]) if withheld else link)
    return found


def _price(text: str) -> Price:
    try:
        first, second = (float(part.strip().removeprefix("$")) for part in text.replace("/", ",").split(","))
        return Price(input=first, output=second)
    except ValueError:
        raise InvalidInput("--price takes dollars per million tokens in and out, as in --price 0.5,2.") from None
