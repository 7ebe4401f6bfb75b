"""Tells operators of an exception that a tool did not expect. The model gets only its type and message."""

import traceback

from backstay.core.errors import ToolError
from backstay.core.log import log
from backstay.core.messages import storable
from backstay.core.redact import redact
from backstay.loop.failures import UnknownOutcome
from backstay.loop.invocation import describe
from backstay.loop.protocols import RaisedError, RunSetup
from backstay.loop.state import CallState

MAX_TRACEBACK = 20_000
_MAX_MESSAGE = 500


def report(setup: RunSetup, call: CallState, error: BaseException | None) -> None:
    """Log the error that a call ended with, and give it to the error hooks, unless the tool raised it on purpose."""
    if error is None or isinstance(error, ToolError | UnknownOutcome):
        return
    message = storable(redact(describe(error)))[:_MAX_MESSAGE]
    text = storable(redact("".join(traceback.format_exception(error))))
    if len(text) > MAX_TRACEBACK:
        text = f"{text[: MAX_TRACEBACK // 2]}\n[... cut ...]\n{text[-MAX_TRACEBACK // 2 :]}"
    log.warning("The tool %s raised in run %s: %s", call.call.name, setup.run.id, " ".join(message.split()))
    log.info("A tool raised:\n%s", text)
    for hook in setup.error_hooks:
        hook(RaisedError(call.call.id, call.call.name, message, text))
