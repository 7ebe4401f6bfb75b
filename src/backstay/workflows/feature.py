"""Workflows as a feature: it gives the loop each run's function, and keeps changed code away from older runs."""

import functools

import msgspec

from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.loop.protocols import RunSetup
from backstay.workflows.definition import Workflow
from backstay.workflows.entries import ClockRead, PatchTaken
from backstay.workflows.program import WorkflowProgram, find_divergence


def register(engine: Engine) -> None:
    def add_program(setup: RunSetup) -> RunSetup:
        if not isinstance(setup.agent, Workflow):
            return setup
        return msgspec.structs.replace(setup, program=WorkflowProgram(engine.store, setup.agent, setup.run))

    engine.extensions.setup_hooks.append(add_program)
    engine.extensions.code_checks.append(functools.partial(find_divergence, engine.store))


FEATURE = Feature(register, entry_types=(ClockRead, PatchTaken))
