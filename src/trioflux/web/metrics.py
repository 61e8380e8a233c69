"""The Prometheus metrics of `/metrics`."""

import trio
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from trioflux.runtime.reports import TurnReport
from trioflux.runtime.runtime import Runtime

_LATENCY_BUCKETS = (
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    120,
)
_LAG_SAMPLE_SECONDS = 0.25


class Metrics:
    """Collects the metrics of `runtime` in `registry`."""

    def __init__(self, runtime: Runtime) -> None:
        self.registry = registry = CollectorRegistry()
        self._runtime = runtime

        def create_histogram(name: str, help_text: str) -> Histogram:
            return Histogram(
                f"trioflux_{name}_seconds", help_text, buckets=_LATENCY_BUCKETS, registry=registry
            )

        def create_counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(f"trioflux_{name}", help_text, labels, registry=registry)

        for name, help_text in [
            ("live_turns", "Running and queued turns."),
            ("readers", "Attached readers."),
            ("paced", "1 while reads from models are throttled under load."),
        ]:
            gauge = Gauge(f"trioflux_{name}", help_text, registry=registry)
            gauge.set_function(lambda name=name: getattr(runtime.statistics(), name))  # type: ignore[misc]
        Gauge(
            "trioflux_live_unresponsive_agents",
            "Unresponsive agents that still run.",
            registry=registry,
        ).set_function(lambda: runtime.statistics().unresponsive_agents)
        self._first_token = create_histogram(
            "time_to_first_token", "From a send to its first frame."
        )
        self._stop_latency = create_histogram(
            "stop_latency", "From a stop until the turn's nursery has closed."
        )
        self._loop_lag = create_histogram("loop_lag", "Event loop lag, as the delay of a timer.")
        self._turns = create_counter("turns", "Ended turns.", "reason")
        self._tokens = create_counter("tokens", "Tokens that models reported.", "kind")
        self._frames = create_counter("frames", "Frames of ended turns.")
        self._blocked_seconds = create_counter(
            "channel_blocked_seconds", "Time agents were blocked on a full channel."
        )
        registry.register(self)
        ProcessCollector(registry=registry)
        runtime.add_listener(self._record_turn)

    def collect(self) -> list[CounterMetricFamily]:
        """Return the counters that the runtime maintains. The registry calls this per scrape."""
        statistics = self._runtime.statistics()
        return [
            CounterMetricFamily(
                "trioflux_replays",
                "Readers that attached to existing frames.",
                statistics.replays,
            ),
            CounterMetricFamily(
                "trioflux_unresponsive_agents",
                "Agents that exceeded cancel_grace_seconds.",
                statistics.unresponsive_agents_total,
            ),
        ]

    async def sample_loop_lag(self) -> None:
        """Measure the event loop's lag periodically, until cancelled."""
        while True:
            deadline = trio.current_time() + _LAG_SAMPLE_SECONDS
            await trio.sleep_until(deadline)
            self._loop_lag.observe(trio.current_time() - deadline)

    def _record_turn(self, report: TurnReport) -> None:
        self._turns.labels(report.reason).inc()
        self._frames.inc(report.frames)
        self._blocked_seconds.inc(report.seconds_blocked)
        usage = report.usage
        for kind, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            if count and count > 0:
                self._tokens.labels(kind).inc(count)
        if report.seconds_to_first_output is not None:
            self._first_token.observe(report.seconds_to_first_output)
        if report.seconds_to_stop is not None:
            self._stop_latency.observe(report.seconds_to_stop)
