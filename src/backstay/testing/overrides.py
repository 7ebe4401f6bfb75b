"""`override`: run agents as they are defined, but on another model."""

import contextlib
from collections.abc import Iterator

from backstay.core.model import Models
from backstay.models import stand_ins
from backstay.models.endpoints import chain


@contextlib.contextmanager
def override(*, model: Models) -> Iterator[None]:
    """Send every request to `model`, whichever model an agent or a run names.

    That includes subagents, handoff targets, runs made inside tools, summaries and learning. It holds for every runtime
    and thread of this process, for the runs that start or go on within the block. No agent is changed.
    """
    key = object()
    stand_ins.active[key] = chain(model)
    try:
        yield
    finally:
        del stand_ins.active[key]
