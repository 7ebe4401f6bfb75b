"""The metrics of a store, defined once, and given to OpenTelemetry or written for Prometheus."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import msgspec

from backstay.operations.health import Health

Points = Iterable[tuple[Mapping[str, str], float]]


class HealthMetric(msgspec.Struct, frozen=True):
    """One metric. `points` gives its value for each set of labels."""

    name: str
    kind: Literal["gauge", "counter"]
    unit: str
    description: str
    points: Callable[[Health], Points]

    @property
    def prometheus_name(self) -> str:
        """The name that OpenTelemetry's own rules give it in Prometheus, before a counter's `_total`."""
        return self.name.replace(".", "_") + ("_seconds" if self.unit == "s" else "")


def _tokens(health: Health) -> Points:
    for each in health.spend_today:
        yield {"model": each.model, "type": "input"}, each.input_tokens
        yield {"model": each.model, "type": "output"}, each.output_tokens


METRICS = (
    HealthMetric(
        "backstay.queue.depth",
        "gauge",
        "{thread}",
        "Threads that are ready and that no live worker has.",
        lambda health: [({"agent": each.agent}, each.depth) for each in health.queues],
    ),
    HealthMetric(
        "backstay.queue.age",
        "gauge",
        "s",
        "The longest that one of those threads has been ready.",
        lambda health: [({"agent": each.agent}, each.oldest_seconds) for each in health.queues],
    ),
    HealthMetric(
        "backstay.runs.unfinished",
        "gauge",
        "{run}",
        "Runs that are queued, running or waiting.",
        lambda health: [({"status": status}, count) for status, count in health.runs.items()],
    ),
    HealthMetric(
        "backstay.runs.held",
        "gauge",
        "{run}",
        "Unfinished runs that wait to be resumed, or for a policy or other code.",
        lambda health: [({}, health.held)],
    ),
    HealthMetric(
        "backstay.workers.busy",
        "gauge",
        "{worker}",
        "Live processes that are driving a thread.",
        lambda health: [({}, health.busy_workers)],
    ),
    HealthMetric(
        "backstay.waits.open",
        "gauge",
        "{wait}",
        "Approvals and outside results that runs wait for.",
        lambda health: [({"kind": "approval"}, health.approvals), ({"kind": "result"}, health.results)],
    ),
    HealthMetric(
        "backstay.waits.age",
        "gauge",
        "s",
        "The age of the oldest open wait.",
        lambda health: [
            ({"kind": "approval"}, health.oldest_approval_seconds),
            ({"kind": "result"}, health.oldest_result_seconds),
        ],
    ),
    HealthMetric(
        "backstay.runs.ended",
        "counter",
        "{run}",
        "Times that a run has ended.",
        lambda health: [
            ({"agent": each.agent, "status": each.status, "reason": each.reason}, each.count)
            for each in health.outcomes
        ],
    ),
    HealthMetric(
        "backstay.calls.interrupted",
        "counter",
        "{call}",
        "Calls that were cut off, and may have had their effect.",
        lambda health: [({"agent": each.agent, "tool": each.tool}, each.count) for each in health.interrupted],
    ),
    HealthMetric(
        "backstay.spend.today.usd",
        "gauge",
        "{USD}",
        "Dollars spent since midnight UTC.",
        lambda health: [({"model": each.model}, each.usd) for each in health.spend_today],
    ),
    HealthMetric("backstay.spend.today.tokens", "gauge", "{token}", "Tokens used since midnight UTC.", _tokens),
)


def prometheus_text(health: Health) -> str:
    """Return the metrics in Prometheus's text format."""
    from prometheus_client import generate_latest
    from prometheus_client.core import Metric
    from prometheus_client.registry import Collector

    class HealthCollector(Collector):
        def collect(self) -> Iterable[Metric]:
            for metric in METRICS:
                family = Metric(metric.prometheus_name, metric.description, metric.kind)
                sample = metric.prometheus_name + ("_total" if metric.kind == "counter" else "")
                for labels, value in metric.points(health):
                    family.add_sample(sample, dict(labels), value)
                yield family

    return generate_latest(HealthCollector()).decode()


def observe(latest: Callable[[], Mapping[str, Health]]) -> None:
    """Register the metrics with the OpenTelemetry SDK. `latest` gives the health of each open store, by its name."""
    from opentelemetry import metrics

    def callback_for(metric: HealthMetric) -> Callable[[metrics.CallbackOptions], Iterable[metrics.Observation]]:
        return lambda _: [
            metrics.Observation(value, {**labels, "backstay.store": store})
            for store, health in latest().items()
            for labels, value in metric.points(health)
        ]

    meter = metrics.get_meter("backstay")
    for metric in METRICS:
        if metric.kind == "counter":
            meter.create_observable_counter(metric.name, [callback_for(metric)], metric.unit, metric.description)
        else:
            meter.create_observable_gauge(metric.name, [callback_for(metric)], metric.unit, metric.description)
