"""The cases, sizes and peers of each suite."""

from collections.abc import Awaitable, Callable

import attrs

from bench.cases import heavy_jobs, load, stops
from bench.measurement import Measurement
from bench.servers import Server

Case = Callable[[Server, int], Awaitable[Measurement]]


async def measure_held(server: Server, size: int) -> Measurement:
    """Streams held, and the measurements at that load"""
    return await load.measure_streams(server, size)


@attrs.frozen
class CaseSpec:
    case: Case
    size: int
    """For sequential stops, the number of stops. For `held`, the maximum stream count."""
    peers: str
    is_baseline: bool = False
    """True for the run at 1/10 of the size, which shows how time scales. --smoke skips it."""

    @property
    def name(self) -> str:
        return self.case.__name__.removeprefix("measure_").replace("_", "-")

    @property
    def title(self) -> str:
        return str(self.case.__doc__).format(size=f"{self.size:,}")


@attrs.frozen
class Suite:
    specs: list[CaseSpec]
    repeats: int = 3


def _add_baseline(case: Case, size: int, peers: str) -> list[CaseSpec]:
    return [CaseSpec(case, size // 10, peers, is_baseline=True), CaseSpec(case, size, peers)]


HEADLINE_PEERS = "trioflux usual bare"
_RESUMABLE_PEERS = "trioflux resumable"
_CANCELLABLE_PEERS = f"{_RESUMABLE_PEERS} embedded taskgroup"
_STORE_PEERS = "trioflux memory redis postgres"
_PROTOCOL_PEERS = "trioflux chat openai ai-sdk ag-ui mcp bridge"
_TRANSPORT_PEERS = "tls http2 anthropic-model tls-model"
_ALL_INTERFACE_PEERS = (
    f"{_PROTOCOL_PEERS} memory redis {_TRANSPORT_PEERS} embedded embedded-sqlite bare"
)

# Starting points of the capacity search. They affect only its duration.
INITIAL_STREAM_COUNTS = {"usual": 100, "direct": 1000}
DEFAULT_INITIAL_STREAM_COUNT = 400

SUITES = {
    "relay": Suite(
        [
            CaseSpec(load.measure_streams, 20, HEADLINE_PEERS),
            CaseSpec(load.measure_streams, 500, HEADLINE_PEERS),
            CaseSpec(load.measure_streams, 1000, "direct"),
            CaseSpec(load.measure_burst, 3000, HEADLINE_PEERS),
        ]
    ),
    "held": Suite([CaseSpec(measure_held, 4000, HEADLINE_PEERS)]),
    "stop": Suite(
        [
            CaseSpec(stops.measure_stop_idle, 100, f"{_CANCELLABLE_PEERS} usual bare"),
            CaseSpec(stops.measure_stop_beside, 200, f"{_CANCELLABLE_PEERS} usual bare"),
            CaseSpec(stops.measure_stop_beside, 500, f"{_CANCELLABLE_PEERS} usual bare"),
        ]
    ),
    "cancel": Suite(
        [
            CaseSpec(stops.measure_stop_early, 100, _CANCELLABLE_PEERS),
            CaseSpec(stops.measure_stop_full, 20, _CANCELLABLE_PEERS),
            CaseSpec(stops.measure_stop_nested, 100, _CANCELLABLE_PEERS),
            CaseSpec(stops.measure_stop_all, 1000, _CANCELLABLE_PEERS),
        ],
        repeats=1,
    ),
    "stores": Suite(
        [
            CaseSpec(load.measure_streams, 200, _STORE_PEERS),
            CaseSpec(load.measure_turns, 200, _STORE_PEERS),
            CaseSpec(stops.measure_stop_idle, 100, "redis postgres"),
            CaseSpec(stops.measure_stop_remote, 100, "redis postgres resumable"),
        ]
    ),
    "interfaces": Suite(
        [
            CaseSpec(
                load.measure_streams,
                100,
                f"{_PROTOCOL_PEERS} {_TRANSPORT_PEERS} embedded taskgroup",
            ),
            CaseSpec(stops.measure_stop_idle, 50, _PROTOCOL_PEERS),
        ],
        repeats=1,
    ),
    "wide": Suite(
        [
            *_add_baseline(load.measure_turns, 300, _ALL_INTERFACE_PEERS),
            *_add_baseline(heavy_jobs.measure_answer, 100_000, _ALL_INTERFACE_PEERS),
            *_add_baseline(heavy_jobs.measure_frame, 1_000_000, _ALL_INTERFACE_PEERS),
            *_add_baseline(heavy_jobs.measure_replay, 100_000, _STORE_PEERS),
            *_add_baseline(heavy_jobs.measure_readers, 1000, _STORE_PEERS),
            *_add_baseline(heavy_jobs.measure_reconnects, 1000, _STORE_PEERS),
            *_add_baseline(heavy_jobs.measure_history, 1000, f"{_STORE_PEERS} anthropic-model"),
            CaseSpec(heavy_jobs.measure_startup, 0, HEADLINE_PEERS),
            *_add_baseline(heavy_jobs.measure_startup, 100_000, "trioflux redis"),
        ],
        repeats=1,
    ),
}
# The default size for --cell is that of the case's last entry.
CASES = {spec.name: spec for suite in SUITES.values() for spec in suite.specs}
