"""The server's JSON response bodies."""

from typing import Any

import attrs

from trioflux.core.frames import Frame
from trioflux.core.messages import Message


@attrs.frozen
class SessionState:
    """A session's state. Times are Unix seconds.

    `turn_id` and `ending` are the latest turn's id and terminal frame. `interrupt` is the payload
    of the pending interrupt.
    """

    id: str
    status: str = "idle"
    turn_id: str | None = None
    last_event_id: str | None = None
    interrupt: dict[str, Any] | None = None
    ending: Frame | None = None
    title: str = ""
    created_at: float | None = None
    updated_at: float | None = None
    metadata: dict[str, Any] = attrs.Factory(dict)
    chat: tuple[str, str] | None = None


@attrs.frozen
class SessionPage:
    """One page of `Client.list_sessions`. `next_cursor` is None on the last page."""

    sessions: list[SessionState]
    next_cursor: str | None = None


@attrs.frozen
class MessageList:
    messages: list[Message]


@attrs.frozen
class StoredTurn:
    messages: list[Message]
    ending: Frame | None
    frames: list[Frame] | None


@attrs.frozen
class StopResult:
    stopped: bool


@attrs.frozen
class StateResult:
    state: dict[str, Any]


@attrs.frozen
class UserResult:
    user: str | None
