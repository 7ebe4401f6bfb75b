"""Workflows: agents whose decisions come from a Python function.

definition.py   `@workflow`, which makes such an agent, with the tools and agents that `discovery.py` finds for it
flow.py         `Flow`, through which the function asks for calls
execution.py    one execution of the function, on the event loop of `event_loop.py`
history.py      what the journal holds of the function's requests and their results
program.py      the link to the loop, and the check that a run still fits the code
"""

from typing import TYPE_CHECKING

from backstay.core.lazy import lazy_exports

if TYPE_CHECKING:
    from backstay.workflows.definition import Workflow, workflow
    from backstay.workflows.flow import Flow
else:
    __getattr__ = lazy_exports(__name__, {"Flow": ".flow", "Workflow": ".definition", "workflow": ".definition"})

__all__ = ["Flow", "Workflow", "workflow"]
