"""Loads `--app`, and opens a runtime that drives no more than a command asks for."""

import asyncio
import contextlib
import dataclasses
import importlib
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from backstay import Agent, AsyncRuntime, Runtime
from backstay.cli.options import Common
from backstay.core.errors import DefinitionError, NotFound
from backstay.core.model import Models
from backstay.core.names import nearest
from backstay.engine.opener import EngineOpener
from backstay.engine.settings import Drive
from backstay.integrations import otel
from backstay.journal import factory
from backstay.journal.location import default_store, is_url
from backstay.runtime.options import RuntimeOptions

R = TypeVar("R", Runtime, AsyncRuntime)


@dataclass(frozen=True)
class App:
    """An agent and the runtime's settings that it needs. `context` is what the built-in agent's runs start with."""

    settings: RuntimeOptions
    agent: Agent
    context: Any = None
    profiles: Mapping[str, Models] = field(default_factory=dict)


def load(common: Common) -> RuntimeOptions:
    """The app's settings, or else empty ones, with the store that the command is to use."""
    found = find(common.app) if common.app is not None else []
    otel.export()  # after the app, which may have set up an SDK of its own
    if isinstance(found, Agent) or (isinstance(found, list | tuple) and all(isinstance(a, Agent) for a in found)):
        found = AsyncRuntime(agents=[found] if isinstance(found, Agent) else found)
    if not isinstance(found, Runtime | AsyncRuntime):
        raise DefinitionError(f"{common.app} is a {type(found).__name__}. Name a Runtime, an agent or a list of them.")
    settings = settings_of(found)
    settings = settings if common.store is None else dataclasses.replace(settings, store=common.store)
    # A tool may use the app's own runtime, which must not adopt other runs either.
    _opening(found).settings = dataclasses.replace(settings, drive="own")
    return settings


def choose(settings: RuntimeOptions, name: str | None) -> Agent:
    """One of the app's agents, or else a stored one."""
    if name in settings.agents or (name is None and len(settings.agents) == 1):
        return settings.agents[name or next(iter(settings.agents))]
    known = list(settings.agents)
    if settings.catalog:
        with contextlib.suppress(NotFound), looking(settings, agents=True) as rt:  # there may be no store yet
            known = [each.name for each in rt.agents.list()]
            if name in known:
                return rt.agents.load(name)
    if not known:
        raise DefinitionError("The app has no agents. List them in Runtime(agents=[...]), or point --app at one.")
    wrong = f"There is no agent {name!r}.{nearest(name, known)} " if name else ""
    raise DefinitionError(f"{wrong}Choose one with --agent: {', '.join(known)}.")


def store_of(settings: RuntimeOptions) -> Path | str:
    """A string is a URL, which may hold a password."""
    where = default_store() if settings.store is None else settings.store
    return str(where) if is_url(where) else Path(where).expanduser()


def settings_of(runtime: Runtime | AsyncRuntime) -> RuntimeOptions:
    return _opening(runtime).settings


def made(kind: type[R], settings: RuntimeOptions, drive: Drive, **changes: Any) -> R:
    """A runtime with these settings. It opens on first use."""
    runtime = kind()
    _opening(runtime).settings = dataclasses.replace(settings, drive=drive, **changes)
    return runtime


def opened(settings: RuntimeOptions, drive: Drive, **changes: Any) -> Runtime:
    return made(Runtime, settings, drive, **changes)


@contextlib.contextmanager
def looking(settings: RuntimeOptions, *, agents: bool = False) -> Iterator[Runtime]:
    """It drives no run, takes no callback that is due, and makes no store. An undo needs the `agents`' tools."""
    settings = settings if agents else dataclasses.replace(settings, agents={}, catalog=None)
    with contextlib.ExitStack() as stack:
        if isinstance(path := store_of(settings), str):
            asyncio.run(_require(path))
        elif not path.exists():
            if settings.store is not None or os.environ.get("BACKSTAY_STORE", "").strip():
                raise NotFound(f"There is no store at {path}. Check the path; only a new run makes a store.")
            empty = stack.enter_context(tempfile.TemporaryDirectory())  # this project has had no run yet
            settings = dataclasses.replace(settings, store=Path(empty, "empty.db"))
        yield stack.enter_context(opened(settings, "none", callbacks={}))


async def _require(url: str) -> None:
    async with factory.opened(url, create=False):
        pass


def _opening(runtime: Runtime | AsyncRuntime) -> EngineOpener[RuntimeOptions]:
    return runtime._opening if isinstance(runtime, AsyncRuntime) else runtime._async._opening


def find(spec: str) -> object:
    where, _, name = spec.strip().rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        where, name = spec.strip(), ""
    found: Any = _module(where)
    usable = [key for key, value in vars(found).items() if isinstance(value, Runtime | AsyncRuntime | Agent)]
    if not name:
        raise DefinitionError(f"--app needs a name too, as in {where}:{usable[-1] if usable else 'runtime'}.")
    for part in name.split("."):
        if not hasattr(found, part):
            raise DefinitionError(f"{where} has no {name!r}. Its runtimes and agents: {', '.join(usable) or 'none'}.")
        found = getattr(found, part)
    return found


def _module(where: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    name, path = where, None
    if where.endswith(".py") or os.sep in where:
        if not (path := Path(where).expanduser().absolute()).is_file():
            raise DefinitionError(f"--app: there is no file {path}. Check the path.")
        top = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        name = ".".join(path.relative_to(top).with_suffix("").parts)
        sys.path.insert(0, str(top))
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise DefinitionError(f"--app: {where} cannot be imported: {type(error).__name__}: {error}{place}") from None
    if path and not (module.__file__ and path.samefile(module.__file__)):
        raise DefinitionError(f"--app: another module is already named {name!r}. Rename {path}.")
    return module
