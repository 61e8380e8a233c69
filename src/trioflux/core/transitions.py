"""The states of a turn, and the only ways between them."""

import enum


class TurnState(enum.StrEnum):
    QUEUED = "queued"  # accepted, and not started
    RUNNING = "running"
    SUSPENDED = "suspended"  # started, but no process is running it
    STOPPING = "stopping"  # the cause of its end is known; its terminal frame is not stored yet
    ENDED = "ended"


class TurnEvent(enum.StrEnum):
    START = "start"
    SUSPEND = "suspend"
    STOP = "stop"  # the agent returned, failed or was cancelled
    FINISH = "finish"


_TRANSITIONS = {
    (TurnState.QUEUED, TurnEvent.START): TurnState.RUNNING,
    (TurnState.QUEUED, TurnEvent.STOP): TurnState.STOPPING,
    (TurnState.RUNNING, TurnEvent.SUSPEND): TurnState.SUSPENDED,
    (TurnState.RUNNING, TurnEvent.STOP): TurnState.STOPPING,
    (TurnState.SUSPENDED, TurnEvent.START): TurnState.RUNNING,
    (TurnState.SUSPENDED, TurnEvent.STOP): TurnState.STOPPING,
    # A stop can arrive while the write that starts the turn is in flight.
    (TurnState.STOPPING, TurnEvent.START): TurnState.STOPPING,
    (TurnState.STOPPING, TurnEvent.FINISH): TurnState.ENDED,
}


def apply_event(state: TurnState, event: TurnEvent) -> TurnState:
    """Return the state that follows `event`. Raises `RuntimeError` if `state` does not allow it."""
    try:
        return _TRANSITIONS[state, event]
    except KeyError:
        raise RuntimeError(f"a turn in state {state} cannot take the event {event}") from None
