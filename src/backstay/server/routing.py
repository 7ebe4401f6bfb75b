"""Request bodies, pages and JSON responses. A route's return type gives its OpenAPI schema."""

import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from backstay import Budget, InvalidInput
from backstay.text import storable

T = TypeVar("T")
Endpoint = TypeVar("Endpoint", bound=Callable[..., Awaitable[Any]])
MAX_PAGE = 200
Name = Annotated[str, Field(min_length=1, max_length=500, pattern=r"^[^\x00]*$")]
Amount = Annotated[float, Field(ge=0, le=10**9)]
Count = Annotated[int, Field(ge=0, le=10**15)]


class RequestBody(BaseModel):
    """The base of request bodies. An unknown field is refused, so a misspelt one is not ignored."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class NewBudget(RequestBody):
    usd: Amount | None = None
    tokens: Count | None = None
    steps: Count | None = None
    tool_calls: Count | None = None
    seconds: Amount | None = None

    def budget(self) -> Budget:
        """Return the runtime's form of this budget."""
        return Budget(**self.model_dump())


@dataclass(frozen=True)
class Page(Generic[T]):
    """Give `next` as `cursor` for the page after this one. It is null on the last."""

    items: list[T]
    next: str | None


@dataclass(frozen=True)
class PageRequest:
    """The `limit` and `cursor` of a request for a list."""

    limit: int
    cursor: str | None

    def of(self, found: Sequence[T], key: Callable[[T], object] = lambda each: getattr(each, "id", None)) -> Page[T]:
        """Return the page from a query that began after the cursor, and asked for one more than the limit."""
        items = list(found[: self.limit])
        return Page(items, str(key(items[-1])) if len(found) > self.limit else None)

    def within(self, whole: Sequence[T]) -> Page[T]:
        """Return the page from a whole list, in which the cursor is an index."""
        start = self.number or 0
        end = start + self.limit
        return Page(list(whole[start:end]), str(end) if end < len(whole) else None)

    @property
    def number(self) -> int | None:
        """The cursor as an index, or None on the first page."""
        if self.cursor is not None and not (self.cursor.isdecimal() and len(self.cursor) < 10):
            raise InvalidInput("That is no cursor of this list. Give the `next` of its last page.")
        return None if self.cursor is None else int(self.cursor)


async def _page_request(limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 50, cursor: str | None = None) -> PageRequest:
    return PageRequest(limit, cursor or None)


Paging = Annotated[PageRequest, Depends(_page_request)]


class Routes:
    """A group of routes, and the decorator that adds one. None is sent as 204, and a `Response` as it is."""

    def __init__(self, tag: str) -> None:
        self.router = APIRouter(prefix="/v1", tags=[tag])
        self.responses: dict[str, tuple[int, Any]] = {}

    def __call__(self, line: str, status: int = 200, **more: Any) -> Callable[[Endpoint], Endpoint]:
        def add(endpoint: Endpoint) -> Endpoint:
            @functools.wraps(endpoint)
            async def answer(**given: Any) -> Response:
                result = await endpoint(**given)
                if result is None:
                    return Response(None, 204)
                return result if isinstance(result, Response) else json_response(result, status)

            method, path = line.split()
            name = endpoint.__name__
            returns = inspect.signature(endpoint).return_annotation
            code = 204 if returns is None else status
            self.router.add_api_route(
                path, answer, methods=[method], status_code=code, operation_id=name, response_model=None, **more
            )
            if returns not in (None, Response):
                self.responses[name] = (code, returns)
            return endpoint

        return add


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response with the value as JSON."""
    return Response(msgspec.json.encode(_plain(value)), status, headers, "application/json")


def _plain(value: Any) -> Any:
    """Return a value as plain data, with the fields that the store leaves out when they have their default."""
    match value:
        case str():
            return storable(str.__str__(value))
        case int() | float() | None:
            return value
        case list() | tuple():
            return [_plain(item) for item in value]
        case msgspec.Struct():
            return _plain(msgspec.structs.asdict(value))
        case Mapping():
            return {_plain(key): _plain(item) for key, item in value.items()}
        case _ if dataclasses.is_dataclass(value):
            return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value
