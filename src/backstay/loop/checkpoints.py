"""A thread's state as of its last compaction, so that folding need not start from the first entry.

It is only a cache. One that another version wrote, or that cannot be read, is ignored.
"""

import functools
import zlib
from typing import get_args

import msgspec

from backstay.journal import threads
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.loop.state import CallState, RunState, State
from backstay.loop.state.call import Phase

# Raise the number when the same entries come to fold differently. A change of fields is noticed by itself.
_FOLD_VERSION = 3
_FIELDS = [(kind.__name__, kind.__struct_fields__) for kind in (State, RunState, CallState, *get_args(Phase))]
_VERSION = zlib.crc32(repr((_FOLD_VERSION, _FIELDS)).encode())


def save(db: Connection, state: State) -> None:
    """Store the state as its thread's checkpoint."""
    threads.put_checkpoint(db, state.key, state.head, _VERSION, zlib.compress(msgspec.json.encode(state), 1))


def find(db: Connection, thread: ThreadRecord) -> State | None:
    """Return the thread's checkpoint, or None if it has none that this version can use."""
    data = threads.checkpoint(db, thread, _VERSION)
    try:
        return _decoder().decode(zlib.decompress(data)) if data else None
    except (zlib.error, msgspec.DecodeError):
        return None


@functools.cache
def _decoder() -> msgspec.json.Decoder[State]:
    return msgspec.json.Decoder(State)
