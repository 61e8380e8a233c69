"""The search for the maximum number of streams that a peer serves within the latency limits."""

from collections.abc import Awaitable, Callable

from bench.measurement import Measurement

TOKEN_DELAY_P99, FIRST_TOKEN_P99 = "token delay p99, ms", "first token p99, ms"
LATENCY_LIMITS_MS = {TOKEN_DELAY_P99: 100, FIRST_TOKEN_P99: 250}
_PRECISION = 1.1


async def search_capacity(
    run_trial: Callable[[int], Awaitable[Measurement]], initial_size: int, max_size: int
) -> Measurement:
    """Find the largest size up to `max_size` at which `run_trial` meets the latency limits.

    The step from `initial_size` grows until the result is bracketed, and bisection follows.
    """
    measurement, size, step_factor = Measurement(), initial_size, _PRECISION
    passed_size, failed_size = 0, None
    while True:
        trial = await run_trial(size)
        measurement.points.append(
            [size, trial.measures[TOKEN_DELAY_P99], trial.measures[FIRST_TOKEN_P99]]
        )
        if all(trial.measures[name] <= limit for name, limit in LATENCY_LIMITS_MS.items()):
            passed_size, measurement.measures = size, trial.measures
        else:
            # Notes about the generator or the machine matter only for a failed trial.
            failed_size, measurement.notes = size, trial.notes
        if failed_size is None:
            size = min(max(round(size * step_factor), size + 1), max_size)
        elif not passed_size:
            size = min(round(size / step_factor), size - 1)
        else:
            size = (passed_size + failed_size) // 2
        step_factor = min(step_factor * step_factor, 2)
        if size == passed_size or (failed_size and failed_size <= round(passed_size * _PRECISION)):
            break
    measurement.measures = {"streams held": passed_size, **measurement.measures}
    return measurement
