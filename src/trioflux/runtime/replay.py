"""Finding the turn that a cursor points into. A partial replay never passes for a whole one."""

from trioflux.core.errors import Gone, InvalidRequest
from trioflux.core.records import SessionRecord, TurnRecord
from trioflux.stores.base import Store

Cursor = int | str | None

_FRAMES_LOST = "the store may have lost frames at or after this cursor; read the history instead"


def parse_cursor(after: Cursor) -> int | None:
    if after is None:
        return None
    text = str(after).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidRequest("a cursor must be a frame's id, or 0")
    return int(text)


def require_issued(cursor: int | None, record: SessionRecord) -> None:
    """Raise `Gone` if the frame at `cursor` may be lost, or `InvalidRequest` if it never existed.

    The last id of a gap is a valid cursor: it is the session's `last_id` until the next frame.
    """
    if cursor is None:
        return
    if any(first <= cursor < last for first, last in record.id_gaps):
        raise Gone(_FRAMES_LOST)
    if cursor > record.last_id:
        if record.id_gaps:
            raise Gone(_FRAMES_LOST)
        raise InvalidRequest(f"cursor {cursor} was never issued: the last id is {record.last_id}")


def require_replayable(
    record: SessionRecord, turn: TurnRecord, cursor: int | None, now: float
) -> None:
    """Raise `Gone` if frames of `turn` that follow `cursor` have expired or were lost."""
    require_issued(cursor, record)
    start, end = cursor or turn.first_id - 1, turn.last_id or record.last_id
    if any(start < last <= end for _, last in record.id_gaps):
        raise Gone(_FRAMES_LOST)
    if turn.expires_at is not None and turn.expires_at <= now and (cursor or 0) < end:
        raise Gone("this turn's frames have expired; its messages are in the history")


async def find_turn_after_cursor(
    store: Store, record: SessionRecord, cursor: int | None
) -> TurnRecord | None:
    """Return the turn that holds the next stored frame after `cursor`, or else the latest.

    A cursor in a gap gives the turn that the gap is in, so that a client can find its messages.
    """
    if cursor is None:
        return record.turn
    for first, last in record.id_gaps:
        if first - 1 <= cursor < last:
            turn = await _find_turn(store, record, last + 1)
            if cursor < first or (turn and turn.first_id <= first <= (turn.last_id or first)):
                return turn
    require_issued(cursor, record)
    return await _find_turn(store, record, cursor + 1)


async def _find_turn(store: Store, record: SessionRecord, event_id: int) -> TurnRecord | None:
    if record.turn is None or event_id >= record.turn.first_id:
        return record.turn
    return await store.find_turn_by_event_id(record.id, event_id)
