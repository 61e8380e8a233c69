"""Performance targets, as ratios of medians within one suite of one run."""

import attrs

STREAMS_HELD = "streams held"
_CPU_PER_TOKEN = "CPU per token, µs"
_STOP_P95 = "model socket p95, ms"


@attrs.frozen
class Target:
    """`subject` must be `required` times better than `baseline`, and ideally `goal` times."""

    suite: str
    case: str
    size: int
    measure: str
    subject: str
    baseline: str | None
    required: float | None
    goal: float | None = None
    baseline_case: str | None = None
    baseline_measure: str | None = None


@attrs.frozen
class Ceiling(Target):
    """`subject` must cost at most `required` times `baseline`, or `required` if that is None."""


TARGETS = [
    Target("held", "held", 4000, STREAMS_HELD, "trioflux", "usual", 3, 5),
    Target("held", "held", 4000, STREAMS_HELD, "trioflux", "bare", 1, 2),
    Target("relay", "streams", 500, _CPU_PER_TOKEN, "trioflux", "usual", 3, 5),
    Target("relay", "streams", 500, _CPU_PER_TOKEN, "trioflux", "bare", 1, 2),
    Target("relay", "burst", 3000, _CPU_PER_TOKEN, "trioflux", "bare", 2, 5),
    Ceiling("relay", "streams", 20, "token delay p50, ms", "trioflux", "usual", 1.5, 1),
    Ceiling("relay", "streams", 500, "memory per stream, KiB", "trioflux", None, 100, 40),
    Target("stop", "stop-beside", 200, _STOP_P95, "trioflux", "usual", 10, 100),
    Target("stop", "stop-beside", 200, _STOP_P95, "trioflux", "bare", None, 2),
    Target("stop", "stop-beside", 500, _STOP_P95, "trioflux", "bare", 0.5, 2),
    *(
        Target(suite, case, size, _STOP_P95, "trioflux", "resumable", None, 2)
        for suite, case, size in [
            ("stop", "stop-idle", 100),
            ("stop", "stop-beside", 200),
            ("stop", "stop-beside", 500),
            ("cancel", "stop-early", 100),
            ("cancel", "stop-full", 20),
            ("cancel", "stop-nested", 100),
            ("cancel", "stop-all", 1000),
        ]
    ),
    Target("stores", "stop-remote", 100, _STOP_P95, "redis", "resumable", None, 2),
    Ceiling(
        "stores", "stop-remote", 100, _STOP_P95, "redis", "redis", 4, baseline_case="stop-idle"
    ),
    Ceiling("stores", "streams", 200, _CPU_PER_TOKEN, "trioflux", "memory", 1.25),
    Ceiling("stores", "streams", 200, _CPU_PER_TOKEN, "postgres", "trioflux", 1.5),
    Ceiling("stores", "turns", 200, "first token p50, ms", "trioflux", "memory", 1.5),
    *(
        Ceiling(
            "stores", "streams", 200, cpu, "redis", "trioflux", 1.5, baseline_measure=_CPU_PER_TOKEN
        )
        for cpu in [_CPU_PER_TOKEN, "CPU per token including Redis, µs"]
    ),
    *(
        Ceiling("interfaces", case, size, measure, protocol, "trioflux", 1.5)
        for case, size, measure in [("streams", 100, _CPU_PER_TOKEN), ("stop-idle", 50, _STOP_P95)]
        for protocol in ["chat", "openai", "ai-sdk", "ag-ui"]
    ),
]
