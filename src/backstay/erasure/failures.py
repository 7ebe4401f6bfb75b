"""Keeps one failure in background work from holding up the rest."""

import contextlib
from collections.abc import Iterator

from backstay.core.errors import RuntimeUnavailable
from backstay.core.log import log
from backstay.loop.invocation import describe


@contextlib.contextmanager
def logged(what: str) -> Iterator[None]:
    """Log an error in place of raising it, unless it says that the runtime is closing."""
    try:
        yield
    except RuntimeUnavailable:
        raise
    except Exception as error:
        log.warning("%s (%s). It will be tried again.", what, describe(error))
