"""Fetches embeddings from any server with OpenAI's `/embeddings`. Keys, proxies and errors work as for a chat model."""

import asyncio
import zlib
from collections.abc import Sequence
from urllib.parse import urlunsplit

import aiohttp
import msgspec

from backstay.core.errors import DefinitionError, ModelError
from backstay.core.model import Model
from backstay.models import chat, responses
from backstay.models.attempt_errors import Rejected, Unreadable, parse_safely
from backstay.models.endpoints import Endpoints
from backstay.models.failures import MAX_ERROR_BYTES, Fault
from backstay.models.providers import locate
from backstay.models.remote import HttpEndpoint
from backstay.models.response_reader import MAX_RESPONSE_BYTES
from backstay.models.wire import TooLarge

_MAX_NUMBERS = 20_000  # For each text. As floats they take up to 16 times the room that they do as JSON.


class _Vector(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _EmbeddingsReply(msgspec.Struct):
    data: list[_Vector]


class RemoteEmbedder(HttpEndpoint):
    def __init__(self, model: Model, endpoints: Endpoints) -> None:
        target = locate(model)
        if target.provider.wire not in (chat, responses):
            raise DefinitionError(
                f"{model.name} has no embeddings in OpenAI's protocol. Use Model('openai-chat:NAME', base_url=...)."
            )
        super().__init__(target, endpoints._transport, endpoints._pauses[target.url, target.name])
        place = self._base._replace(netloc=self._base.netloc.rpartition("@")[2], path=f"{self._base.path}/embeddings")
        self._url, self._display_url = urlunsplit(place), urlunsplit(place._replace(query=""))
        if model.options:  # An option such as `dimensions` changes the vectors, so it changes the name too.
            self.name += f"#{zlib.crc32(msgspec.json.encode(dict(model.options), order='sorted')):08x}"

    async def embed(self, texts: Sequence[str]) -> list[list[float]]:
        key = self._key()
        tries = 0
        while True:
            await self._pause.wait(self._account)
            try:
                async with self._slots, asyncio.timeout(self._model.timeout):
                    return await self._post(texts, key)
            except (aiohttp.ClientError, OSError, Rejected, Unreadable, TooLarge) as cause:
                error: ModelError = self._error(cause, key)
            if not error.retryable or (tries := tries + 1) > self.retries:
                raise error  # outside the handler, so that it carries no other exception, which might hold the key
            await asyncio.sleep(error.retry_after or min(0.25 * 2**tries, 8))

    async def _post(self, texts: Sequence[str], key: str) -> list[list[float]]:
        body = msgspec.json.encode({**self._model.options, "model": self._target.name, "input": texts})
        session = self._transport.session(self._base.netloc)
        received = bytearray()
        async with session.post(
            self._url, data=body, headers=self._credentials.headers(key), proxy=self._proxy, allow_redirects=False
        ) as response:
            async for piece in response.content.iter_any():
                received += piece
                if len(received) > MAX_RESPONSE_BYTES:
                    raise TooLarge(f"{MAX_RESPONSE_BYTES >> 20} MiB")
        if response.status >= 300:
            raise Rejected(
                parse_safely(Fault.read, bytes(received[:MAX_ERROR_BYTES]), response.status), response.headers
            )
        if received.count(b",") > _MAX_NUMBERS * max(len(texts), 1):
            raise Unreadable(f"it has more than {_MAX_NUMBERS:,} numbers for each text")
        data = parse_safely(msgspec.json.Decoder(_EmbeddingsReply).decode, received).data
        if len(data) != len(texts) or len({len(each.embedding) for each in data}) != 1 or not data[0].embedding:
            raise Unreadable("it does not have one vector of one size for each text")
        return [each.embedding for each in sorted(data, key=lambda each: each.index)]
