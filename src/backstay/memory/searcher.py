"""Runs a search: by vectors if there is a model for them, then the ranking, then a reranker if there is one."""

import asyncio
import functools
import inspect
import math
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from backstay.core.errors import DefinitionError
from backstay.core.log import log
from backstay.core.model import Model
from backstay.core.redact import redact
from backstay.journal.store import Connection, Store
from backstay.loop import request_mask
from backstay.loop.invocation import describe
from backstay.loop.request_mask import RequestMask
from backstay.memory import masking, memories, ranker, words
from backstay.memory.memories import Item, Scope, SearchScope
from backstay.models import Endpoints

if TYPE_CHECKING:
    from backstay.memory.embedders import Embedder

MAX_QUERY = 4000
MAX_EMBEDDED = 2048
MAX_REINDEXED = 10_000
_REINDEXED_PER_WRITE = 200
_BATCH = 64
_MIN_RERANKED = 30


@dataclass(frozen=True, kw_only=True)
class Search:
    """How a runtime searches memory, beyond matching words.

    Args:
        embeddings: An ONNX model, as a Hugging Face repository or a folder, or a provider's, as a `Model` or its name.
        rerank: A function, sync or async, that scores a list of texts for a query, such as a cross-encoder.
    """

    embeddings: str | os.PathLike[str] | Model | None = None
    rerank: Callable[[str, list[str]], Iterable[float] | Awaitable[Iterable[float]]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.embeddings, str | os.PathLike | Model | None) or self.embeddings == "":
            raise DefinitionError("embeddings must name a model, as in Search(embeddings='Xenova/all-MiniLM-L6-v2').")
        if not (self.rerank is None or callable(self.rerank)):
            raise DefinitionError("rerank must be a function of a query and a list of texts that returns their scores.")


class Searcher:
    """Searches one runtime's memory."""

    def __init__(self, store: Store, endpoints: Endpoints, options: Search) -> None:
        self._store = store
        self._endpoints = endpoints
        self._options = options
        self._embedding_locks: weakref.WeakValueDictionary[SearchScope, asyncio.Lock] = weakref.WeakValueDictionary()

    async def search(
        self, scope: SearchScope, query: str, k: int, *, outside: str | None = None, mask: RequestMask | None = None
    ) -> list[Item]:
        """Return the best `k` items for a query. The conversation and episodes of the thread `outside` are left out.

        What a provider or a reranker is given goes through the current run's mask, or else through `mask`.
        """
        mask = request_mask.current.get() or mask
        await self._reindex(scope.scope)
        whole, query = query, _shortened(query)
        near = await self._near(scope, whole, outside, mask) if self._options.embeddings and query.strip() else {}
        wanted = max(k, _MIN_RERANKED) if self._options.rerank else k
        hits = await self._store.read(lambda db: ranker.rank(db, scope, query, wanted, near, _hidden(db, outside)))
        return (await self._reranked(whole, hits, mask) if self._options.rerank and len(hits) > 1 else hits)[:k]

    async def search_with_fallback(
        self, scope: SearchScope, query: str, k: int, *, outside: str | None = None
    ) -> list[Item]:
        """Search, and fall back to matching words if a model fails. That serves a run better than an error."""
        if self._options != Search():
            try:
                return await self.search(scope, query, k, outside=outside)
            except Exception as error:
                log.warning("Memory is searched by words alone this time: %s", redact(describe(error)))
        return await Searcher(self._store, self._endpoints, Search()).search(scope, query, k, outside=outside)

    async def _reindex(self, scope: Scope) -> None:
        """Bring the index of a scope's older items up to date, in writes that are short enough to hold up no run."""
        if not await self._store.read(lambda db: memories.unstemmed(db, scope, 1)):
            return
        batch = functools.partial(ranker.reindex, scope=scope, limit=_REINDEXED_PER_WRITE)
        for _ in range(MAX_REINDEXED // _REINDEXED_PER_WRITE):
            if await self._store.write(batch, durable=False, locks=[memories.lock_name(scope)]) < _REINDEXED_PER_WRITE:
                return

    @functools.cached_property
    def _embedder(self) -> "Embedder":
        from backstay.memory.embedders import embedder_for

        assert self._options.embeddings
        return embedder_for(self._options.embeddings, self._endpoints)

    async def _near(
        self, scope: SearchScope, query: str, outside: str | None, mask: RequestMask | None
    ) -> dict[int, float]:
        """Return the keys of the items that are closest in meaning, best first, with their scores.

        Items get their vectors here, so that adding one never waits for a model, and the model can be changed.
        """
        from backstay.memory import embedders

        store = self._store
        name = self._embedder.name
        is_remote = not isinstance(self._embedder, embedders.LocalEmbedder)
        async with self._embedding_locks.setdefault(scope, asyncio.Lock()):
            fresh = await store.read(lambda db: memories.unembedded(db, scope, name, MAX_EMBEDDED))
            for batch in (fresh[at : at + _BATCH] for at in range(0, len(fresh), _BATCH)):
                sent = await masking.sendable(store, mask, batch) if is_remote else dict(enumerate(batch))
                if not (items := [batch[index] for index in sent]):
                    continue
                vectors = await embedders.packed(self._embedder, [_passage(item) for item in sent.values()])
                put = functools.partial(memories.put_vectors, embedder=name, items=items, vectors=vectors)
                await store.write(put, durable=False, locks=[memories.lock_name(scope.scope)])

        if not await store.read(lambda db: memories.has_vectors(db, scope, name)):
            return {}
        query = _shortened(await mask.text(query) if mask and is_remote else query)
        named = await store.read(lambda db: set(ranker.speakers(db, scope, query)))
        # A speaker's name would draw the query to every greeting, and the ranking attends to speakers itself.
        topic = " ".join(word for word in query.split() if not named.intersection(words.asked(word)))
        (wanted,) = await embedders.packed(self._embedder, [topic or query])

        def read(db: Connection) -> Callable[[], dict[int, float]]:
            hidden = _hidden(db, outside)
            if getattr(db, "has_pgvector", False):  # Then the vectors are compared in the database.
                closest = memories.likeness(db, scope, name, wanted, hidden, embedders.NEAREST)
                return functools.partial(embedders.scaled, closest)
            stored = memories.vectors(db, scope, name)
            return functools.partial(embedders.nearest, wanted, {key: stored[key] for key in stored.keys() - hidden})

        return await asyncio.to_thread(await store.read(read))

    async def _reranked(self, query: str, hits: list[Item], mask: RequestMask | None) -> list[Item]:
        """Return the hits in a new order, by the sum of their own score and the reranker's.

        The two count equally, because the reranker sees neither neighbours nor dates.
        """
        assert self._options.rerank
        sent = await masking.sendable(self._store, mask, hits)
        if len(sent) < len(hits):
            return hits
        query = _shortened(await mask.text(query) if mask else query)
        given = await asyncio.to_thread(self._options.rerank, query, [_passage(hit) for hit in sent.values()])
        rerank_scores = [float(each) for each in (await given if inspect.isawaitable(given) else given)]
        if len(rerank_scores) != len(hits) or not all(map(math.isfinite, rerank_scores)):
            raise DefinitionError(f"rerank was given {len(hits)} texts, and must return a finite number for each.")
        blends = zip(hits, _scaled([hit.score for hit in hits]), _scaled(rerank_scores), strict=True)
        return sorted((msgspec.structs.replace(hit, score=a + b) for hit, a, b in blends), key=lambda hit: -hit.score)


def _shortened(query: str) -> str:
    return query if len(query) <= MAX_QUERY else f"{query[: MAX_QUERY // 2]} {query[-MAX_QUERY // 2 :]}"


def _hidden(db: Connection, thread: str | None) -> set[int]:
    return memories.of_thread(db, thread) if thread else set()


def _passage(item: Item) -> str:
    """Return the text that a model is given for an item."""
    return (f"{item.speaker}: {item.text}" if item.speaker and item.kind == "fact" else item.text)[:MAX_QUERY]


def _scaled(scores: Sequence[float]) -> list[float]:
    """Return the scores scaled to lie from 0 to 1."""
    least, most = min(scores), max(scores)
    return [(score - least) / (most - least or 1) for score in scores]
