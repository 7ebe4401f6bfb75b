"""Loads `--app`, and opens a runtime that drives no more runs than a command asks for."""

import contextlib
import importlib
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from backstay import Agent, AsyncRuntime, DefinitionError, NotFound, Runtime, RuntimeOptions, RuntimeUnavailable
from backstay.cli.options import Common
from backstay.integrations import otel
from backstay.models import Models
from backstay.stores import require_store
from backstay.text import nearest
from backstay.types import Drive


@dataclass(frozen=True)
class App:
    """An agent, with the runtime's options that it needs and the context that its runs start with."""

    settings: RuntimeOptions
    agent: Agent
    context: Any = None
    profiles: Mapping[str, Models] = field(default_factory=dict)


def load(common: Common) -> RuntimeOptions:
    """Return the options of the app's runtime, or the defaults if there is no app, with the command's store."""
    found = [] if common.app is None else import_object(common.app)
    otel.export()  # This comes after the app, which may have set up an SDK of its own.
    if isinstance(found, Agent):
        found = [found]
    if isinstance(found, list | tuple) and all(isinstance(each, Agent) for each in found):
        found = AsyncRuntime(agents=found)
    if not isinstance(found, Runtime | AsyncRuntime):
        raise DefinitionError(f"{common.app} is a {type(found).__name__}. Name a Runtime, an agent or a list of them.")
    settings = found.options
    if common.store is not None:
        settings = settings.replace(store=common.store)
    # A tool may use the app's own runtime, which must not adopt other runs either. One that the app opened as it
    # was imported keeps its options.
    with contextlib.suppress(RuntimeUnavailable):
        found.configure(settings.replace(drive="own"))
    return settings


def choose_agent(settings: RuntimeOptions, name: str | None) -> Agent:
    """Return the app's agent or the stored agent of that name. With no name, return the app's only agent."""
    if name is not None and name in settings.agents:
        return settings.agents[name]
    if name is None and len(settings.agents) == 1:
        return next(iter(settings.agents.values()))
    known = list(settings.agents)
    if settings.catalog:
        with contextlib.suppress(NotFound), open_idle(settings, with_agents=True) as rt:  # There may be no store yet.
            known = [each.name for each in rt.agents.list()]
            if name in known:
                return rt.agents.load(name)
    if not known:
        raise DefinitionError("The app has no agents. List them in Runtime(agents=[...]), or point --app at one.")
    wrong = f"There is no agent {name!r}.{nearest(name, known)} " if name else ""
    raise DefinitionError(f"{wrong}Choose one with --agent: {', '.join(known)}.")


def open_runtime(settings: RuntimeOptions, *, drive: Drive, **changes: Any) -> Runtime:
    """Return a runtime with these options and changes. It opens its store on first use."""
    return Runtime.from_options(settings.replace(drive=drive, **changes))


@contextlib.contextmanager
def open_idle(settings: RuntimeOptions, *, with_agents: bool = False) -> Iterator[Runtime]:
    """Open a runtime that drives no run, takes no callback that is due, and creates no store.

    It has the app's agents and catalog only if `with_agents` is set, as for an undo, which needs their tools.
    """
    if not with_agents:
        settings = settings.replace(agents={}, catalog=None)
    with contextlib.ExitStack() as stack:
        location = settings.location
        if isinstance(location, str):
            require_store(location)
        elif not location.exists():
            if settings.store is not None or os.environ.get("BACKSTAY_STORE", "").strip():
                raise NotFound(f"There is no store at {location}. Check the path; only a new run makes a store.")
            empty = stack.enter_context(tempfile.TemporaryDirectory())  # This project has had no run yet.
            settings = settings.replace(store=Path(empty, "empty.db"))
        yield stack.enter_context(open_runtime(settings, drive="none", callbacks={}))


def import_object(spec: str) -> object:
    """Return the object that `MODULE:NAME` or `FILE.py:NAME` names."""
    where, _, name = spec.strip().rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        where, name = spec.strip(), ""
    found: Any = _import_module(where)
    usable = [key for key, value in vars(found).items() if isinstance(value, Runtime | AsyncRuntime | Agent)]
    if not name:
        raise DefinitionError(f"--app needs a name too, as in {where}:{usable[-1] if usable else 'runtime'}.")
    for part in name.split("."):
        if not hasattr(found, part):
            raise DefinitionError(f"{where} has no {name!r}. Its runtimes and agents: {', '.join(usable) or 'none'}.")
        found = getattr(found, part)
    return found


def _import_module(where: str) -> ModuleType:
    """Import a module by its name, looking in the current folder first, or by the path of its file."""
    sys.path.insert(0, os.getcwd())
    name = where
    path = None
    if where.endswith(".py") or os.sep in where:
        path = Path(where).expanduser().absolute()
        if not path.is_file():
            raise DefinitionError(f"--app: there is no file {path}. Check the path.")
        import_root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        name = ".".join(path.relative_to(import_root).with_suffix("").parts)
        sys.path.insert(0, str(import_root))
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise DefinitionError(f"--app: {where} cannot be imported: {type(error).__name__}: {error}{place}") from None
    if path and not (module.__file__ and path.samefile(module.__file__)):
        raise DefinitionError(f"--app: another module is already named {name!r}. Rename {path}.")
    return module
