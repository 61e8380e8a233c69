"""What a runtime reports about its turns: to the log, to listeners and in statistics."""

import logging
from collections.abc import Callable

import attrs
import trio

from trioflux.core.messages import Usage
from trioflux.core.records import SessionRecord
from trioflux.session.execution import TurnTimings

logger = logging.getLogger("trioflux")


@attrs.frozen
class TurnReport:
    """How a turn went. `reason` is a `done` reason, an error code or `interrupt`.

    `frames` is the number of its frames. The durations are in seconds, as this process saw them:
    from the request to the end and to the first frame, from a stop to the end, and the time that
    the agent waited on a full channel.
    """

    session_id: str
    turn_id: str
    user: str | None
    reason: str
    frames: int
    usage: Usage
    seconds: float
    seconds_to_first_output: float | None
    seconds_to_stop: float | None
    seconds_blocked: float


@attrs.define
class Reporter:
    listeners: list[Callable[[TurnReport], None]] = attrs.Factory(list)
    # Readers that attached to a turn which already had frames.
    replay_count: int = 0
    unresponsive_agent_count: int = 0
    total_unresponsive_agent_count: int = 0

    def report_turn(
        self, record: SessionRecord, reason: str, usage: Usage, timings: TurnTimings
    ) -> None:
        """Report the end of `record`'s latest turn."""
        assert record.turn
        now, first_output_at = trio.current_time(), timings.first_output_at
        report = TurnReport(
            session_id=record.id,
            turn_id=record.turn.id,
            user=record.owner,
            reason=reason,
            frames=record.last_id - record.turn.first_id + 1,
            usage=usage,
            seconds=now - timings.requested_at,
            seconds_to_first_output=_subtract(first_output_at, timings.requested_at),
            seconds_to_stop=_subtract(now, timings.stopped_at),
            seconds_blocked=timings.blocked_seconds,
        )
        logger.log(
            logging.WARNING if reason == "server_lost" else logging.INFO,
            "turn ended: session=%r turn=%r reason=%s frames=%d seconds=%.3f",
            *(report.session_id, report.turn_id, reason, report.frames, report.seconds),
        )
        for listener in self.listeners:
            try:
                listener(report)
            except Exception:
                logger.exception("a turn listener failed")


def _subtract(later: float | None, earlier: float | None) -> float | None:
    return None if later is None or earlier is None else later - earlier
