"""Workflows as a feature: it gives the loop each run's function, and keeps changed code away from older runs."""

import msgspec

from backstay.core.agent import Agent
from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.loop.protocols import RunSetup
from backstay.loop.state import RunState, State
from backstay.workflows.entries import ClockRead, PatchTaken


def register(engine: Engine) -> None:
    def add_program(setup: RunSetup) -> RunSetup:
        if not setup.agent.is_workflow:
            return setup
        from backstay.workflows.definition import Workflow
        from backstay.workflows.program import WorkflowProgram

        assert isinstance(setup.agent, Workflow)
        return msgspec.structs.replace(setup, program=WorkflowProgram(engine.store, setup.agent, setup.run))

    async def check_code(state: State, run: RunState, agent: Agent) -> str | None:
        has_subagents = any(call.intent and call.intent.child for call in run.calls)  # One may be a workflow.
        if not (run.submitted.workflow or agent.is_workflow or has_subagents):
            return None
        from backstay.workflows.program import find_divergence

        return await find_divergence(engine.store, state, run, agent)

    engine.extensions.setup_hooks.append(add_program)
    engine.extensions.code_checks.append(check_code)


FEATURE = Feature(register, entry_types=(ClockRead, PatchTaken))
