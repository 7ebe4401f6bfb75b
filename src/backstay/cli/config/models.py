"""Chooses the model for a command: from its options, from a profile, or as it was stored with the run."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from backstay import DefinitionError, InvalidInput, Model, Price
from backstay.cli.options import ModelOptions
from backstay.models import Endpoint, Models, chain, describe, revive, same_server
from backstay.text import nearest
from backstay.types import ModelFunction


def fallback_chain(models: Models) -> list[Model | Endpoint]:
    """Return a model and its fallbacks as a list, in which each name has become a `Model`."""
    return [Model(each) if isinstance(each, str) else each for each in chain(models)]


def fixed(models: Models | ModelFunction | None) -> Models | None:
    """Return an agent's model, or None if a function chooses it for each run."""
    return None if callable(models) else models


def by_name(name: str, profiles: Mapping[str, Models]) -> Models:
    """Return the profile of that name, or else the name itself if it has the form provider:name."""
    if name not in profiles and ":" not in name:
        raise DefinitionError(
            f"{name!r} is no profile of a trusted backstay.toml.{nearest(name, profiles)} "
            "Name a profile, or a model as provider:name, as in anthropic:claude-sonnet-5-5."
        )
    return profiles.get(name, name)


def chosen(options: ModelOptions, profiles: Mapping[str, Models], otherwise: Models | ModelFunction) -> Models | None:
    """Return the model that the options ask for, or None if none was given.

    Without `--model`, the other options adjust the model `otherwise`.
    """
    changes: dict[str, Any] = {name: value for name, value in vars(options).items() if value is not None}
    if not changes:
        return None
    adjusted = by_name(changes.pop("model"), profiles) if "model" in changes else fixed(otherwise)
    if adjusted is None:
        raise InvalidInput("A function chooses the agent's model, so it cannot be adjusted. Name another with --model.")
    base = fallback_chain(adjusted)
    if "price" in changes:
        changes["price"] = _parse_price(changes["price"])
    models = [_adjusted(each, changes) for each in base if isinstance(each, Model)]
    if len(models) < len(base):
        raise InvalidInput("The agent's own model has no such settings. Name another with --model.")
    return models


def _adjusted(model: Model, changes: Mapping[str, Any]) -> Model:
    """Apply the options. A key and headers were given for one server, and do not follow `--base-url` to another."""
    adjusted = dataclasses.replace(model, **changes)
    if "base_url" not in changes or not (model.api_key or model.headers) or same_server(adjusted, model):
        return adjusted
    return dataclasses.replace(adjusted, api_key="" if model.api_key == "" else None, headers={})


def restored(description: list[dict[str, Any]], known: Iterable[Models]) -> Models | None:
    """Return the model that was stored with a run, or None if it cannot be rebuilt.

    Keys and headers are not stored, so they come from a `known` model with the same name and address.
    """
    candidates = [each for models in known for each in fallback_chain(models) if isinstance(each, Model)]
    models = []
    for stored in description:
        settings = {key: value for key, value in stored.items() if key not in ("profile", "withheld")}
        secrets = _secrets_for(stored, candidates)
        if secrets is None or not (revived := revive([settings])):
            return None
        model = fallback_chain(revived)[0]
        if not isinstance(model, Model):
            return None
        models.append(dataclasses.replace(model, **secrets) if secrets else model)
    return models


def _secrets_for(stored: dict[str, Any], candidates: list[Model]) -> dict[str, Any] | None:
    """Return the settings that were withheld from a stored model, or None if no candidate has them or two disagree."""
    withheld = stored.get("withheld")
    if not withheld:
        return {}
    found = []
    for candidate in candidates:
        described = describe(candidate)[0]
        is_same_model = candidate.name == stored["name"] and described.get("base_url") == stored.get("base_url")
        if is_same_model and described.get("withheld") == withheld:
            found.append({name: getattr(candidate, name) for name in withheld})
    if not found or any(each != found[0] for each in found):
        return None
    return found[0]


def _parse_price(text: str) -> Price:
    try:
        first, second = (float(part.strip().removeprefix("$")) for part in text.replace("/", ",").split(","))
        return Price(input=first, output=second)
    except ValueError:
        raise InvalidInput("--price takes dollars per million tokens in and out, as in --price 0.5,2.") from None
