"""The route that parses Markdown and highlights code for a page."""

import asyncio
from typing import Annotated

from fastapi import Request
from pydantic import Field

from backstay import InvalidInput
from backstay.server.dependencies import State
from backstay.server.markup import Element, Markup
from backstay.server.routing import RequestBody, Routes

route = Routes("markup")
MAX_CHARACTERS = 100_000
MAX_TEXTS = 200
MAX_AT_ONCE = 8


class Source(RequestBody):
    """Markdown, or code if it has a `language`."""

    text: str
    language: Annotated[str | None, Field(max_length=100)] = None


class Sources(RequestBody):
    texts: Annotated[tuple[Source, ...], Field(max_length=MAX_TEXTS)] = ()


@route("POST /markup")
async def parse_markup(request: Request, state: State, body: Sources) -> list[list[Element]]:
    """Return the blocks of each text, as trees of elements. Nothing is stored, so a viewer may ask too."""
    if sum(len(each.text) for each in body.texts) > MAX_CHARACTERS:
        raise InvalidInput(f"The texts have over {MAX_CHARACTERS:,} characters in all. Send them in parts.")

    def parse() -> list[list[Element]]:
        markup = Markup()
        return [
            markup.markdown(each.text) if each.language is None else [markup.code(each.text, each.language)]
            for each in body.texts
        ]

    with state.hold_slot(request.state.caller, "texts to parse", MAX_AT_ONCE):
        return await asyncio.to_thread(parse)
