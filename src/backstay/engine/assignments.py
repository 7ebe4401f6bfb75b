"""What one process remembers about its runs beyond the journal: the agent and the model that each was given."""

import contextvars
import functools

import msgspec

from backstay.core.agent import Agent
from backstay.core.model import Models
from backstay.engine.extensions import Extensions
from backstay.engine.settings import Settings
from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.loop.state import RunState
from backstay.models import revive

_MAX_ENDED_RUNS = 1000
EMPTY_CONTEXT = contextvars.Context()


class Assignment(msgspec.Struct, frozen=True):
    """A run that this process started, resumed, decided or cancelled. A cancelled one needs no agent."""

    agent: Agent | None
    model: Models | None = None
    context: contextvars.Context = msgspec.field(default_factory=contextvars.copy_context)


class Assignments:
    """The agents that this process has, and the runs that it has been asked to drive."""

    def __init__(self, settings: Settings, extensions: Extensions) -> None:
        self._settings = settings
        self._extensions = extensions
        # The runtime's own agents, and those that runs have been started with, by name.
        self.agents = dict(settings.agents)
        self.active: dict[str, Assignment] = {}
        self._ended: dict[str, Assignment] = {}

    @functools.cached_property
    def adopted_names(self) -> list[str]:
        """The names of the agents whose runs this process drives, whoever started them."""
        return [*self._settings.agents, *self._stored_names()] if self._settings.drive == "all" else []

    @property
    def known_names(self) -> list[str]:
        """The names of all the agents that this process has, spelt as in `ThreadRecord.agent`."""
        return [*self.agents, *self._stored_names()]

    def agent_of(self, run: str, submitted: RunRecord | e.Submitted, db: Connection | None = None) -> Agent | None:
        """Return a run's agent, or None if this process lacks it. Given `db`, a stored agent is loaded if need be."""
        assignment = self._find(run)
        if assignment and assignment.agent:
            return assignment.agent
        if submitted.definition is None:
            return self.agents.get(submitted.agent)
        stored = self._extensions.stored_agents
        return stored.find_agent(submitted.definition, db) if stored else None

    def model_of(self, run: RunState) -> Models | None:
        """Return the run's own model, or None. A model's key is not stored, so only the process given it has it."""
        assignment = self._find(run.id)
        if assignment and assignment.model is not None:
            return assignment.model
        if run.model and "profile" in run.model[0] and self._extensions.stored_agents:
            return self._extensions.stored_agents.models.get(run.model[0]["profile"])
        return revive(run.model) if run.model else None

    def can_drive(self, run: RunState, db: Connection) -> bool:
        """Return whether this process has the run's agent, and its own model if it has one."""
        if self.agent_of(run.id, run.submitted, db) is None:
            return False
        return run.model is None or self.model_of(run) is not None

    def wants(self, run: str, agent: str) -> bool:
        """Return whether the run is assigned to this process, or is of an agent whose runs it adopts."""
        adopts = self._settings.drive == "all" if agent == threads.ANY_AGENT else agent in self.adopted_names
        return adopts or run in self.active

    def add(self, run: str, agent: Agent, model: Models | None) -> None:
        """Assign a run to this process. If no model is given, it keeps the one that it had."""
        old = self.active.get(run) or self._ended.pop(run, None)
        if old and model is None:
            model = old.model
        self.active[run] = Assignment(agent, model)

    def suspend(self, run: str) -> None:
        """Drop the context of a run that waits, and the whole assignment if the run would be adopted anyway."""
        old = self.active[run]
        if self._settings.drive == "all" and not self._is_local(old):
            del self.active[run]
        else:
            self.active[run] = Assignment(old.agent, old.model, EMPTY_CONTEXT)

    def end(self, run: str, *, is_deleted: bool) -> None:
        """Drop an ended run. The latest ones keep an agent or a model that only this process has, for a resume."""
        old = self.active.pop(run, None)
        if old and self._is_local(old) and not is_deleted:
            self._ended[run] = Assignment(old.agent, old.model, EMPTY_CONTEXT)
            if len(self._ended) > _MAX_ENDED_RUNS:
                del self._ended[next(iter(self._ended))]

    def outside_queue(self) -> list[str]:
        """Return the assigned runs that a shared store's queue will not bring to this process."""
        return [
            run for run, each in self.active.items() if not (self.adopted_names and each.agent) or self._is_local(each)
        ]

    def _find(self, run: str) -> Assignment | None:
        return self.active.get(run) or self._ended.get(run)

    def _stored_names(self) -> list[str]:
        return [threads.STORED_AGENT] if self._extensions.stored_agents else []

    def _is_local(self, assignment: Assignment) -> bool:
        """Return whether the assignment has an agent or a model that other workers cannot be expected to have."""
        agent = assignment.agent
        if agent is None:
            return False
        is_known = agent.stored_version or agent is self._settings.agents.get(agent.name)
        return assignment.model is not None or not is_known
