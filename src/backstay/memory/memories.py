"""What is remembered, and the index of its terms.

Each source has a block of keys, and its items take them in order. So neighbours are found by arithmetic, and no item's
words are stored with another's. A term is indexed as a hash of itself, its scope and its kind: no scope's items are
ever seen by another's search, and what FTS5 keeps of a deleted row until its next merge is not text.
"""

import hashlib
import json
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from backstay.core.messages import Value
from backstay.core.names import SEPARATOR, check_label
from backstay.journal.store import Connection, matching, subtree

Kind: TypeAlias = Literal["fact", "conversation", "episode"]
KINDS: tuple[Kind, ...] = ("fact", "conversation", "episode")
BLOCK = 2**20
# Keys left unused at each end of a block, so that nothing is the neighbour of another source's item.
MARGIN = 8


class Scope(Value, frozen=True, kw_only=True):
    """The tenant, the caller and the agent that a memory belongs to. Scopes that differ in any field share nothing."""

    tenant: str | None = None
    caller: str = ""
    agent: str = ""

    def __post_init__(self) -> None:
        if self.tenant is not None:
            check_label("A scope's tenant", self.tenant, SEPARATOR)
        for name, value in (("caller", self.caller), ("agent", self.agent)):
            if value != "":
                check_label(f"A scope's {name}", value)


class Episode(Value, frozen=True):
    """A summary of one run.

    `calls` names its tools in order, `outcome` is its status, and `usd` includes its subagents.
    """

    request: str
    calls: tuple[str, ...]
    outcome: str
    usd: float
    score: float | None = None


class Item(Value, frozen=True):
    """One remembered fact, message or episode.

    `run` is the run that it came from. `score` orders the results of one search.
    """

    id: str
    text: str
    scope: Scope
    kind: Kind
    at: datetime
    source: str | None = None
    speaker: str | None = None
    run: str | None = None
    episode: Episode | None = None
    score: float = 0


class SearchScope(NamedTuple):
    """The items that one search may see."""

    scope: Scope
    kinds: Sequence[Kind] = KINDS


_SELECT = "SELECT key, id, text, scope, kind, at, source, speaker, run, episode FROM memories"
_AMONG = "IN (SELECT value FROM json_each(?))"
_IS_VISIBLE = f"scope = ? AND kind {_AMONG}"


def lock_name(scope: Scope) -> str:
    """Return the name by which a write locks a scope's items."""
    return _lock_of(_name(scope))


def _lock_of(scope: str) -> str:
    return f"memory\n{scope}"


def put(db: Connection, item: Item, terms: Sequence[str], weight: float, key: int | None = None) -> None:
    """Add an item after the last of its source, or replace the one with its id. `key` is a key that it had before."""
    scope = _name(item.scope)
    db.lock(lock_name(item.scope), table="memories")
    key = remove(db, item.id) or key
    query = "SELECT max(key) FROM memories WHERE scope = ? AND kind = ? AND source = ?"
    (last,) = db.execute(query, (scope, item.kind, item.source)).fetchone()
    if not last or last % BLOCK >= BLOCK - MARGIN:
        key = _new_block(db) * BLOCK + MARGIN
    elif not key or key // BLOCK != last // BLOCK or db.execute(f"{_SELECT} WHERE key = ?", (key,)).fetchone():
        key = last + 1
    hashes = _hashes(item, terms)
    episode = item.episode and msgspec.json.encode(item.episode).decode()
    about = (item.source, item.run, item.speaker, item.at.timestamp(), weight, episode)
    db.execute(
        """INSERT INTO memories (key, id, scope, kind, source, run, speaker, at, weight, episode, text, terms, stemmed)
           VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 1)""",
        (key, item.id, scope, item.kind, *about, item.text, hashes),
    )
    if isinstance(db, sqlite3.Connection):  # PostgreSQL keeps its own index up to date
        db.execute("INSERT INTO memory_terms (rowid, terms) VALUES (?, ?)", (key, hashes))


def unstemmed(db: Connection, scope: Scope, limit: int) -> dict[int, Item]:
    """Return, by key, the newest items that were indexed before format 4, which added the stems of other languages."""
    query = f"{_SELECT} WHERE scope = ? AND stemmed = 0 ORDER BY key DESC LIMIT ?"
    return {row[0]: _item(row) for row in db.execute(query, (_name(scope), limit))}


def replace_terms(db: Connection, key: int, item: Item, terms: Sequence[str]) -> None:
    """Index an item by other terms. It keeps its key and its vector."""
    db.lock(lock_name(item.scope), table="memories")
    hashes = _hashes(item, terms)
    if isinstance(db, sqlite3.Connection):
        (old,) = db.execute("SELECT terms FROM memories WHERE key = ?", (key,)).fetchone()
        db.execute("INSERT INTO memory_terms (memory_terms, rowid, terms) VALUES ('delete', ?, ?)", (key, old))
        db.execute("INSERT INTO memory_terms (rowid, terms) VALUES (?, ?)", (key, hashes))
    db.execute("UPDATE memories SET terms = ?, stemmed = 1 WHERE key = ?", (hashes, key))


def _new_block(db: Connection) -> int:
    """Return a block after all that are in use. On PostgreSQL other scopes may be taking one, so a sequence counts."""
    unused: int = db.execute("SELECT coalesce(max(key), 0) FROM memories").fetchone()[0] // BLOCK + 1
    if isinstance(db, sqlite3.Connection):
        return unused
    counted: int = db.execute("SELECT nextval('memory_blocks')").fetchone()[0]
    if counted < unused:  # The items came from an older format, or from another store.
        db.lock(None)
        db.execute("SELECT setval('memory_blocks', ?)", (unused,))
    return max(counted, unused)


def remove(db: Connection, id: str) -> int | None:
    """Remove an item, and return the key that it had, or None if there was no such item."""
    return next(iter(_remove(db, "id = ?", (id,))), None)


def forget_runs(db: Connection, runs: Iterable[str], *, facts: bool = True) -> None:
    """Remove what came from these runs and their subagents."""
    for run in runs:
        tree, ids = subtree("run", run)
        _remove(db, tree if facts else f"{tree} AND kind != 'fact'", ids)


def forget_caller(db: Connection, tenant: str, caller: str) -> int:
    """Remove the items of a caller's scopes, those that they spoke, and those of their runs. Return how many."""
    in_scopes = "scope >= ? AND scope < ?"  # The character after a newline ends the range.
    removed = _remove(db, in_scopes, (f"{tenant}\n{caller}\n", f"{tenant}\n{caller}\v"))
    spoken = f"{in_scopes} AND kind = 'fact' AND speaker = ?"  # In a conversation, a speaker may be "user".
    removed += _remove(db, spoken, (f"{tenant}\n", f"{tenant}\v", caller))
    removed += _remove(db, "run IN (SELECT id FROM runs WHERE tenant = ? AND caller = ?)", (tenant, caller))
    if isinstance(db, sqlite3.Connection):  # Until its next merge, FTS5 keeps the hashes of deleted terms.
        db.execute("INSERT INTO memory_terms (memory_terms) VALUES ('optimize')")
    return len(removed)


def rate(db: Connection, run: str, score: float | None) -> None:
    """Set the score of a run's episode, if it has one."""
    if (item := episode_of(db, run)) and item.episode:
        rated = msgspec.json.encode(msgspec.structs.replace(item.episode, score=score)).decode()
        db.execute("UPDATE memories SET episode = ? WHERE id = ?", (rated, item.id))


def find(db: Connection, id: str) -> Item | None:
    """Return the item with this id, or None."""
    return _first(db, "id = ?", id)


def key_of(db: Connection, id: str) -> int | None:
    """Return the key of the item with this id, or None."""
    return next((key for (key,) in db.execute("SELECT key FROM memories WHERE id = ?", (id,))), None)


def episode_of(db: Connection, run: str) -> Item | None:
    """Return a run's episode, or None."""
    return _first(db, "run = ? AND kind = 'episode'", run)


def fact_saying(db: Connection, scope: Scope, text: str) -> Item | None:
    """Return the fact in this scope that has exactly this text and no source, or None."""
    return _first(db, "scope = ? AND kind = 'fact' AND source IS NULL AND text = ?", _name(scope), text)


def newest(
    db: Connection, scope: Scope | None, kinds: Sequence[Kind], limit: int, before: Item | None, *, any_agent: bool
) -> list[Item]:
    """Return a page of items, newest first. With `any_agent`, it covers the scope's caller under every agent."""

    def page(name: str | None) -> list[Any]:
        where, values = matching({"scope = ?": name})
        if before:
            where += " AND (at, key) < (SELECT at, key FROM memories WHERE id = ?)"
            values.append(before.id)
        # The expression keeps the planner to the index that is in order of time.
        query = f"{_SELECT} WHERE {where} AND kind || '' {_AMONG} ORDER BY at DESC, key DESC LIMIT ?"
        return list(db.execute(query, (*values, json.dumps(kinds), limit)))

    scopes = scopes_of(db, scope) if scope and any_agent else [scope]
    rows = [row for each in scopes for row in page(_name(each) if each else None)]
    rows.sort(key=lambda row: (row[5], row[0]), reverse=True)
    return [_item(row) for row in rows[:limit]]


def scopes_of(db: Connection, owner: Scope) -> list[Scope]:
    """Return the scopes that have items and whose tenant and caller are those of `owner`. Each costs one query."""
    start = _name(msgspec.structs.replace(owner, agent=""))
    scopes, comparison, last = [], ">=", start
    while row := db.execute(
        f"SELECT scope FROM memories WHERE scope {comparison} ? ORDER BY scope LIMIT 1", (last,)
    ).fetchone():
        if not row[0].startswith(start):
            break
        comparison, last = ">", row[0]
        scopes.append(msgspec.structs.replace(owner, agent=last.removeprefix(start)))
    return scopes


def count(db: Connection, visible: SearchScope, most: int) -> int:
    """Return the number of items that a search may see, counting no further than `most`."""
    query = f"SELECT count(*) FROM (SELECT 1 FROM memories WHERE {_IS_VISIBLE} LIMIT ?) AS few"
    return int(db.execute(query, (*_visible_values(visible), most)).fetchone()[0])


def having(db: Connection, visible: SearchScope, *terms: str, most: int | None = None) -> list[int]:
    """Return the keys of the items with any of the terms, in order. With `most`, return only the last so many."""
    hashes = [_hash(_name(visible.scope), kind, term) for kind in visible.kinds for term in terms]
    if not isinstance(db, sqlite3.Connection):
        # `+ 0` keeps the planner from walking every key in order.
        query = "SELECT key FROM memories WHERE lexemes(terms) @@ ?::tsquery ORDER BY key + 0 DESC LIMIT ?"
        return sorted(key for (key,) in db.execute(query, (" | ".join(hashes), most or None)))
    last = f"ORDER BY rowid DESC LIMIT {most:d}" if most else ""
    query = f"SELECT group_concat(key) FROM (SELECT rowid AS key FROM memory_terms WHERE memory_terms MATCH ? {last})"
    (keys,) = db.execute(query, (" OR ".join(hashes),)).fetchone()
    return sorted(msgspec.json.decode(f"[{keys or ''}]"))


def traits(db: Connection, visible: SearchScope, keys: Collection[int]) -> list[tuple[int, str | None, float]]:
    """Return the key, the speaker and the weight of each of these items that the search may see."""
    query = f"SELECT key, speaker, weight FROM memories WHERE key {_AMONG} AND +scope = ? AND +kind {_AMONG}"
    return list(db.execute(query, (json.dumps(list(keys)), *_visible_values(visible))))


def at_keys(db: Connection, keys: Collection[int]) -> dict[int, Item]:
    """Return the items that have these keys."""
    return {row[0]: _item(row) for row in db.execute(f"{_SELECT} WHERE key {_AMONG}", (json.dumps(list(keys)),))}


def of_thread(db: Connection, thread: str) -> set[int]:
    """Return the keys of a thread's own conversation and episodes."""
    query = "SELECT key FROM memories WHERE run IN (SELECT id FROM runs WHERE thread = ?) AND kind != 'fact'"
    return {key for (key,) in db.execute(query, (thread,))}


def unembedded(db: Connection, visible: SearchScope, embedder: str, limit: int) -> list[Item]:
    """Return the newest items that have no vector from this embedder."""
    query = f"{_SELECT} WHERE {_IS_VISIBLE} AND coalesce(embedder, '') != ? ORDER BY key DESC LIMIT ?"
    return [_item(row) for row in db.execute(query, (*_visible_values(visible), embedder, limit))]


def put_vectors(db: Connection, embedder: str, items: Sequence[Item], vectors: Sequence[bytes]) -> None:
    """Store the items' vectors, except for an item that was corrected or forgotten meanwhile."""
    for item in items:
        db.lock(lock_name(item.scope), table="memories")
    rows = [(embedder, vector, item.id, item.text) for item, vector in zip(items, vectors, strict=True)]
    db.executemany("UPDATE memories SET embedder = ?, vector = ? WHERE id = ? AND text = ?", rows)


def vectors(db: Connection, visible: SearchScope, embedder: str) -> dict[int, bytes]:
    """Return this embedder's vectors, by the keys of their items."""
    query = f"SELECT key, vector FROM memories WHERE {_IS_VISIBLE} AND embedder = ?"
    return dict(iter(db.execute(query, (*_visible_values(visible), embedder))))


def likeness(
    db: Connection, visible: SearchScope, embedder: str, query: bytes, hidden: Collection[int], most: int
) -> list[tuple[int, float | None]]:
    """Return the closest items' keys, and by how much each is closer than the average. It needs pgvector.

    The figure is None for a vector of another size.
    """
    compared = f"""SELECT key, likeness(embedding, (SELECT unpacked(?))) AS cosine FROM memories
                   WHERE {_IS_VISIBLE} AND embedder = ? AND NOT key {_AMONG}"""
    ranked = f"SELECT key, cosine - avg(cosine) OVER () FROM ({compared}) AS compared ORDER BY 2 DESC LIMIT ?"
    return list(db.execute(ranked, (query, *_visible_values(visible), embedder, json.dumps(list(hidden)), most)))


def has_vectors(db: Connection, visible: SearchScope, embedder: str) -> bool:
    """Return whether any item that the search may see has a vector from this embedder."""
    query = f"SELECT 1 FROM memories WHERE {_IS_VISIBLE} AND embedder = ? LIMIT 1"
    return db.execute(query, (*_visible_values(visible), embedder)).fetchone() is not None


def _remove(db: Connection, where: str, values: Sequence[object]) -> list[int]:
    scopes = [scope for (scope,) in db.execute(f"SELECT DISTINCT scope FROM memories WHERE {where}", values)]
    if not scopes:
        return []
    for scope in scopes:
        db.lock(_lock_of(scope), table="memories")
    rows = list(db.execute(f"DELETE FROM memories WHERE {where} RETURNING key, terms", values))
    if isinstance(db, sqlite3.Connection):
        db.executemany("INSERT INTO memory_terms (memory_terms, rowid, terms) VALUES ('delete', ?, ?)", rows)
    return [key for key, _ in rows]


def _first(db: Connection, where: str, *values: object) -> Item | None:
    row = db.execute(f"{_SELECT} WHERE {where} LIMIT 1", values).fetchone()
    return _item(row) if row else None


def _item(row: Sequence[Any]) -> Item:
    """Return the item for a row of `_SELECT`."""
    _, id, text, scope, kind, at, source, speaker, run, episode = row
    tenant, caller, agent = scope.split("\n")
    return Item(
        id=id,
        text=text,
        scope=Scope(tenant=tenant or None, caller=caller, agent=agent),
        kind=kind,
        at=datetime.fromtimestamp(at, UTC),
        source=source,
        speaker=speaker,
        run=run,
        episode=msgspec.json.decode(episode, type=Episode) if episode else None,
    )


def _name(scope: Scope) -> str:
    return f"{scope.tenant or ''}\n{scope.caller}\n{scope.agent}"


def _visible_values(visible: SearchScope) -> tuple[str, str]:
    return _name(visible.scope), json.dumps(visible.kinds)


def _hashes(item: Item, terms: Sequence[str]) -> str:
    scope = _name(item.scope)
    return " ".join(_hash(scope, item.kind, term) for term in dict.fromkeys(terms))


def _hash(scope: str, kind: str, term: str) -> str:
    return hashlib.blake2s(f"{scope}\n{kind}\n{term}".encode(), digest_size=6).hexdigest()
