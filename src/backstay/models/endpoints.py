"""Turns what a user writes as `model=` into endpoints that share one runtime's connections and rate limits."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from backstay.core.endpoint import Endpoint
from backstay.core.errors import DefinitionError
from backstay.core.model import Model, Models, PydanticModel
from backstay.models import stand_ins
from backstay.models.keys import origin
from backstay.models.local import LocalEndpoint, may_be_local
from backstay.models.prices import SeenBills
from backstay.models.providers import PROVIDERS, locate
from backstay.models.remote import HttpEndpoint
from backstay.models.transport import RateLimitPause, Transport

# The cache is bounded, because an application may make a `Model` for each tenant's key.
_MAX_REMEMBERED = 1024


class Endpoints:
    """Makes and caches the endpoints of one runtime."""

    def __init__(self) -> None:
        self._transport = Transport()
        self._pauses: defaultdict[tuple[str, str], RateLimitPause] = defaultdict(RateLimitPause)
        self._bills: defaultdict[tuple[str, str], SeenBills] = defaultdict(SeenBills)
        self._known: dict[tuple[type, str], HttpEndpoint] = {}

    def resolve(self, models: Models) -> tuple[Endpoint, ...]:
        """Return the endpoints to try, in order. It does no I/O."""
        links = chain(stand_ins.instead_of(models))
        return tuple(self._remote(link) if isinstance(link, str | Model) else link for link in links)

    def _remote(self, model: str | Model) -> HttpEndpoint:
        key = (str, model) if isinstance(model, str) else (Model, repr(vars(model) | {"via": id(model.via)}))
        if (remote := self._known.get(key)) is None:
            target = locate(Model(model) if isinstance(model, str) else model)
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            kind = LocalEndpoint if may_be_local(target) else HttpEndpoint
            if target.model.via:
                from backstay.models.bridge import Bridge as kind
            place = target.url, target.name
            remote = self._known[key] = kind(target, self._transport, self._pauses[place], self._bills[place])
        return remote

    async def close(self) -> None:
        """Close the connections of all the endpoints."""
        await self._transport.close()


def same_server(first: Model, second: Model) -> bool:
    """Return whether two models are reached at the same scheme, host and port."""
    return origin(locate(first).url) == origin(locate(second).url)


def chain(models: Models) -> list[str | Model | Endpoint]:
    """Return a `model=` value as a flat list of the models to try, in order."""
    given: Sequence[object] = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    return [link for each in given or (None,) for link in _links(each)]


def _links(given: object) -> list[str | Model | Endpoint]:
    if isinstance(given, (str, Model, Endpoint)):
        return [given]
    if not isinstance(given, PydanticModel):
        raise DefinitionError(
            "model= takes 'provider:name', a Model, a Pydantic AI model, or a list of at least one of them to fall "
            f"back through. The providers are {', '.join(PROVIDERS)}."
        )
    # A FallbackModel is split up, so that each attempt is journalled and is charged at its own model's price.
    if (fallback := sys.modules.get("pydantic_ai.models.fallback")) and isinstance(given, fallback.FallbackModel):
        return chain(given.models)
    return [Model(f"{given.system}:{given.model_name}"[:256], via=given)]
