"""Runs as OpenTelemetry spans and metrics, by the GenAI conventions.

A host that has an SDK has imported OpenTelemetry. Until then it is not imported here, and a run has no observer.
"""

import sys

from backstay.core.caller import RunInfo
from backstay.core.endpoint import Endpoint
from backstay.loop.protocols import RunObserver

# The API's module for each signal, and the function that gives its provider.
_SIGNALS = {"opentelemetry.trace": "get_tracer_provider", "opentelemetry.metrics": "get_meter_provider"}


def has_sdk() -> bool:
    """Return whether an OpenTelemetry SDK is installed as a provider. The API's own providers do nothing."""
    for module, name in _SIGNALS.items():
        provider = getattr(sys.modules.get(module), name, None)
        if provider and not type(provider()).__module__.startswith(module):
            return True
    return False


def current() -> str | None:
    """Return the current span in the form that is stored in the journal, or None."""
    if not has_sdk():
        return None
    from backstay.tracing.spans import current_trace

    return current_trace()


def observer_for(run: RunInfo, endpoints: tuple[Endpoint, ...], *, content: bool) -> RunObserver | None:
    """Return an observer that traces the run, or None if there is no SDK."""
    if not has_sdk():
        return None
    from backstay.tracing.spans import Spans

    return Spans(run, endpoints[0].name if endpoints else "", content=content)
