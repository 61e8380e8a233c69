"""Completing a turn from the stored history when its frames cannot be streamed."""

from typing import Literal

import attrs

from trioflux.client.api import Api
from trioflux.client.records import SessionState, StoredTurn
from trioflux.core.errors import NotFound
from trioflux.core.frames import CONTENT, REASONING, Frame
from trioflux.core.history import build_frames


@attrs.frozen
class HistoryFrame(Frame):
    """A frame rebuilt from history. Text frames have no `event_id`.

    Attributes:
        replaces: The payload is a message's whole text, and replaces the part already received.
            Set only for a cursor inside a turn that release 0.1.0 stored.
    """

    replaces: bool = False


async def fetch_remaining_frames(
    api: Api, session_path: str, turn_id: str | None, cursor: int | None
) -> list[HistoryFrame] | Literal["running", "missing"]:
    """Fetch a turn's frames after `cursor`, up to its terminal frame.

    Without `turn_id`, the turn is the one that follows `cursor`, or the latest if that is None too.

    Returns:
        The frames, "running" if the turn may still end, or "missing" if it does not exist.
    """
    session = await api.request_json("GET", session_path, SessionState)
    is_running = session.status == "running"
    if turn_id is None and cursor is None:
        turn_id = session.turn_id
    if session.status == "idle":
        return "missing"
    if is_running and session.turn_id == turn_id:
        return "running"
    try:
        turn = await api.request_json(
            "GET", f"{session_path}/turn", StoredTurn, turn_id=turn_id, after=cursor or 0
        )
    except NotFound:
        # The turn may be queued behind the running one.
        return "running" if is_running else "missing"
    if turn.ending is None:
        return "running"
    if turn.frames is None:
        return [*_build_replacement_frames(turn, cursor or 0), _convert_frame(turn.ending)]
    # `frames` is empty if the cursor is the id of a terminal frame that was malformed.
    return [_convert_frame(frame) for frame in turn.frames or [turn.ending]]


def _build_replacement_frames(turn: StoredTurn, cursor: int) -> list[HistoryFrame]:
    """Return the non-terminal frames after `cursor` for a turn without stored text offsets."""
    last_ids = [int(message.event_id or 0) for message in turn.messages]
    next_id = min((last_id for last_id in last_ids if last_id >= cursor), default=None)
    return [
        _convert_frame(frame, replaces=last_id == next_id and frame.type in (CONTENT, REASONING))
        for message, last_id in zip(turn.messages, last_ids, strict=True)
        for frame in build_frames([message], cursor)
    ]


def _convert_frame(frame: Frame, *, replaces: bool = False) -> HistoryFrame:
    return HistoryFrame(frame.type, frame.event_id, frame.payload, replaces=replaces)
