"""What is known of a run beyond its snapshot: what it was started with, its other versions, and its undos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backstay.core.caller import Caller
from backstay.core.model import Models
from backstay.engine.access import find_run, find_thread
from backstay.engine.engine import Engine
from backstay.journal import fork_origins, runs
from backstay.journal.store import Connection
from backstay.models import describe
from backstay.undo.forks import submission_of
from backstay.undo.history import UndoHistory, UndoRecord, UndoStatus
from backstay.undo.versions import TurnVersion, versions_of


@dataclass(frozen=True)
class RunChoices:
    """The agent, model and skill that a run was started with.

    `model` is None for the agent's own. Otherwise it names a profile of the catalog, or the model if none has it.
    """

    agent: str | None = None
    model: str | None = None
    skill: str | None = None


@dataclass(frozen=True)
class RunDetails:
    """What a run was started with, and what has happened to it since.

    `versions` are the runs that answer the same turn in forks, with this one, or none if it is the only one.
    `undo_status` is "undone", "partly_undone", "redone" or "rewound", and is None until `undos` has something.
    """

    choices: RunChoices
    is_workflow: bool
    versions: tuple[TurnVersion, ...]
    undo_status: UndoStatus | None
    undos: tuple[UndoRecord, ...]


def of_runs(db: Connection, engine: Engine, viewer: Caller | None, ids: Sequence[str]) -> list[RunDetails]:
    """Return the details of each of these runs."""
    history = UndoHistory(db)
    found = []
    for id in ids:
        run = find_run(db, id, viewer)
        submitted = submission_of(db, run)
        status, undos = history.of(run)
        choices = RunChoices(run.agent, _model_name(submitted.model, _profiles(engine)), submitted.skill)
        found.append(RunDetails(choices, submitted.workflow, versions_of(db, run), status, undos))
    return found


def choices_of_thread(db: Connection, engine: Engine, viewer: Caller | None, thread: str) -> RunChoices:
    """Return the choices of a thread's latest run, or in a new fork those of the run that it was made before."""
    thread = find_thread(db, thread, viewer).id
    latest = runs.newest(db, limit=1, thread=thread)
    source = submission_of(db, latest[0]) if latest else fork_origins.find(db, thread)
    if source is None:
        return RunChoices()
    return RunChoices(source.agent, _model_name(source.model, _profiles(engine)), source.skill)


def _profiles(engine: Engine) -> Mapping[str, Models]:
    catalog = engine.extensions.stored_agents
    return catalog.models if catalog else {}


def _model_name(stored: list[dict[str, Any]] | None, profiles: Mapping[str, Models]) -> str | None:
    if not stored:
        return None
    matching = (name for name, model in profiles.items() if describe(model) == stored)
    return str(stored[0].get("profile") or next(matching, stored[0]["name"]))
