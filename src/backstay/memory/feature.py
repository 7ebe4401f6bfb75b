"""Memory as a feature: it recalls before a run, records after it, and forgets what is deleted or rewound."""

import functools

import msgspec

from backstay.engine.engine import Engine
from backstay.engine.extensions import ErasedCaller, with_end_hook
from backstay.engine.feature import Feature
from backstay.journal.store import Connection
from backstay.loop.protocols import RunSetup
from backstay.memory import memories
from backstay.memory.backend import MemoryBackend
from backstay.memory.reverser import MemoryReverser
from backstay.memory.tools import MemoryAccess
from backstay.undo.extensions import ChangeKind, UndoExtensions


def register(engine: Engine) -> None:
    backend = MemoryBackend(engine.store, engine.endpoints, engine.settings.feature_options["search"])
    extensions = engine.extensions
    extensions.add(backend)
    extensions.resources[MemoryAccess] = backend.access
    extensions.setup_hooks.append(functools.partial(_add_memory, backend))
    extensions.delete_hooks.append(memories.forget_runs)
    extensions.erase_hooks.append(_erase)
    undo = extensions.get(UndoExtensions)
    undo.kinds["memory"] = ChangeKind(reverser=lambda: MemoryReverser(engine.store), needs_agent=lambda change: False)
    undo.rewind_hooks.append(functools.partial(memories.forget_runs, facts=False))


def _erase(db: Connection, erased: ErasedCaller) -> dict[str, int]:
    return {"memories": memories.forget_caller(db, erased.tenant, erased.caller.id)}


def _add_memory(backend: MemoryBackend, setup: RunSetup) -> RunSetup:
    if sources := backend.sources(setup.agent, setup.run):
        setup = msgspec.structs.replace(setup, sources=[*setup.sources, *sources], takeover_sources=sources)
    record = backend.at_end(setup.agent, setup.run)
    return with_end_hook(setup, record) if record else setup


FEATURE = Feature(register)
