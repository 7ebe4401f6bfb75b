"""The ways in which one attempt over HTTP can fail, and what the user is told about each."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec

from backstay.core.errors import ModelError
from backstay.models.error_formatter import ErrorFormatter
from backstay.models.failures import Fault
from backstay.models.response_reader import Unfinished
from backstay.models.wire import NoFinishReason, TooLarge

T = TypeVar("T")

THINKING_TIMEOUTS = 12  # A model may think unseen for this many times its timeout, if the connection shows life.
# What working on JSON of an unforeseen shape can raise.
BAD_JSON_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RecursionError,
    OverflowError,
    msgspec.MsgspecError,
)


class Unreadable(Exception):
    """The response is not in the provider's protocol."""


class EndlessThinking(Exception):
    """The connection is alive, but the model has thought unseen for longer than it may."""


class Rejected(Exception):
    """The provider answered with an error."""

    def __init__(self, fault: Fault, headers: Mapping[str, str]) -> None:
        self.fault, self.headers = fault, headers
        self.is_conceded = False  # The next attempt leaves out what was refused.


def parse_safely(step: Callable[..., T], *arguments: object) -> T:
    """Run a parser on what the server sent, which may be anything. Raise Unreadable if it fails."""
    try:
        return step(*arguments)
    except BAD_JSON_ERRORS as error:
        raise Unreadable(str(error)) from None


def explain(cause: Exception, formatter: ErrorFormatter, timeout: float, *, is_proxied: bool) -> ModelError:
    """Return the ModelError for an attempt that got neither a reply nor an error from the provider."""
    import aiohttp

    name = formatter.model
    why = formatter.quote(str(cause) or type(cause).__name__)
    unreached = f"{name} cannot be reached at {formatter.place}{' through the proxy' if is_proxied else ''} ({why})."
    match cause:
        case aiohttp.ClientConnectorCertificateError():
            return ModelError(f"{unreached} To trust a private authority, set SSL_CERT_FILE.", refused=True)
        case aiohttp.InvalidURL():
            return ModelError(f"{unreached} Check base_url and the proxy variables.", refused=True)
        case aiohttp.ClientConnectorError() | aiohttp.ConnectionTimeoutError() | aiohttp.ClientHttpProxyError():
            remedy = "Check that the server is running, and base_url, the network and the proxy variables."
            return ModelError(f"{unreached} {remedy}", retryable=True, refused=True)
        case TimeoutError():
            message = f"{name} sent nothing for {timeout:g} s. If it is just slow, raise its timeout=."
        case EndlessThinking():
            seconds = THINKING_TIMEOUTS * timeout
            return ModelError(
                f"{name} was still thinking after {seconds:g} s. Lower its reasoning=, or raise timeout=."
            )
        case TooLarge():
            return ModelError(f"{name} sent more than {cause} in one reply. Give it a max_output_tokens=.")
        case Unreadable():
            message = f"The reply of {name} cannot be read ({why}). Check that {formatter.place} speaks its protocol."
        case Unfinished():
            message = f"{name} ended its response before the reply was complete. Try again, or check base_url."
        case NoFinishReason():
            remedy = "If its server never sends one, use Model(..., stream=False)."
            message = f"{name} gave no finish reason, so its reply may not be whole. {remedy}"
        case _:
            message = f"The connection to {name} broke ({why}). Try again, or check the network."
    return ModelError(message, retryable=True)
