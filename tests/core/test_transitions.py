"""Properties of the turn's state machine, whatever its table holds."""

import itertools
from contextlib import suppress

import pytest

from trioflux.core.transitions import TurnEvent, TurnState, apply_event


def list_valid_paths(max_length=6):
    """Each sequence of events that a new turn accepts, with the state that it leads to."""
    paths = [((), TurnState.QUEUED)]
    for events, state in paths:
        for event in TurnEvent if len(events) < max_length else ():
            with suppress(RuntimeError):
                paths.append(((*events, event), apply_event(state, event)))
    return paths


def test_every_state_is_reachable_and_can_still_end():
    paths = list_valid_paths()
    assert {state for _, state in paths} == set(TurnState)
    finished = [events for events, state in paths if state is TurnState.ENDED]
    for events, _ in list_valid_paths(4):
        assert any(path[: len(events)] == events for path in finished)


def test_a_turn_ends_only_after_exactly_one_stop():
    for events, state in list_valid_paths():
        assert events.count(TurnEvent.STOP) <= 1
        if state is TurnState.ENDED:
            assert TurnEvent.STOP in events and events.index(TurnEvent.FINISH) == len(events) - 1


def test_a_stopped_turn_never_runs_again():
    for events, state in list_valid_paths():
        if TurnEvent.STOP in events:
            assert state in (TurnState.STOPPING, TurnState.ENDED)


def test_a_running_turn_cannot_be_started_twice():
    for events, state in list_valid_paths():
        if state is TurnState.RUNNING:
            assert all(earlier != later for earlier, later in itertools.pairwise(events))


def test_an_illegal_event_is_named_with_its_state():
    with pytest.raises(RuntimeError, match=r"ended.*start"):
        apply_event(TurnState.ENDED, TurnEvent.START)
