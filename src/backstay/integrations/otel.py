"""Sets up an OpenTelemetry SDK for the command line, from the standard `OTEL_*` variables."""

import os
import sys
from typing import Any

from backstay.core.errors import DefinitionError
from backstay.core.log import log
from backstay.core.redact import redact
from backstay.models.providers import setting
from backstay.tracing import has_sdk

__all__ = ["export", "flush"]

_PROTOCOLS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def export() -> None:
    """Start exporting traces and metrics as the `OTEL_*` variables say, unless the app has its own SDK.

    The variables may be meant for other programs, so a mistake in them only logs a warning.
    """
    wanted = {signal: _exporters(signal) for signal in ("traces", "metrics")}
    if not any(wanted.values()) or setting("OTEL_SDK_DISABLED").lower() == "true" or has_sdk():
        return
    try:
        _install(wanted["traces"], wanted["metrics"])
    except ImportError:
        log.warning("OTEL_* variables are set, but nothing is exported. For that, pip install 'backstay[otel]'.")
    except Exception as error:
        log.warning("Nothing is exported to OpenTelemetry: %s Check the OTEL_* variables.", redact(str(error)))


def flush() -> None:
    """Send what has not been exported yet. It is for a process that will exit without running its exit handlers."""
    if has_sdk():
        from opentelemetry import metrics, trace

        for provider in (trace.get_tracer_provider(), metrics.get_meter_provider()):
            if force_flush := getattr(provider, "force_flush", None):  # Only an SDK's providers have it.
                force_flush()


def _exporters(signal: str) -> list[str]:
    """Return the entry point names of a signal's exporters. There are none unless an endpoint or exporter is set."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}"
    default = "otlp" if setting(f"{own}_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT") else "none"
    names = [name.strip() for name in (setting(f"OTEL_{signal.upper()}_EXPORTER") or default).lower().split(",")]
    protocol = setting(f"{own}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL").lower() or "http/protobuf"
    otlp = _PROTOCOLS.get(protocol, f"otlp over {protocol}")
    return [otlp if name == "otlp" else name for name in names if name not in ("", "none")]


def _install(for_traces: list[str], for_metrics: list[str]) -> None:
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    spans = [_exporter("traces", name) for name in for_traces]
    points = [_exporter("metrics", name) for name in for_metrics]
    is_named = setting("OTEL_SERVICE_NAME") or "service.name" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    resource = Resource.create({} if is_named else {"service.name": "backstay"})
    if spans:
        provider = TracerProvider(resource=resource)
        for each in spans:
            provider.add_span_processor(BatchSpanProcessor(each))
        trace.set_tracer_provider(provider)
    if points:
        readers = [each if isinstance(each, MetricReader) else PeriodicExportingMetricReader(each) for each in points]
        metrics.set_meter_provider(MeterProvider(readers, resource))


def _exporter(signal: str, name: str) -> Any:
    from importlib.metadata import entry_points

    for point in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        exporter = point.load()
        # Standard output belongs to the command.
        return exporter(out=sys.stderr) if name == "console" else exporter()
    fix = "pip install opentelemetry-exporter-otlp-proto-grpc" if "grpc" in name else "use otlp, console or none"
    raise DefinitionError(f"no exporter of {signal} named {name!r} is installed; {fix}.")
