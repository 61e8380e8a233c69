"""Reading sessions from a store: ownership, visible history, and the clock for stored times."""

import math
import time
from collections.abc import AsyncIterator, Sequence
from typing import Self

import attrs
import trio

from trioflux.core import changes
from trioflux.core.errors import NotFound
from trioflux.core.history import ResultOrderer, get_visible_ranges, supersede_from
from trioflux.core.messages import Message, ToolCall
from trioflux.core.records import Change, SessionRecord, TurnRecord
from trioflux.core.requests import TurnRequest, is_valid_id
from trioflux.stores.base import Store

# A long history is read in pages, so that other sessions' writes pass between them.
_PAGE_MESSAGES = 500


class SessionRepository:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._clock_offset = trio.current_time() - time.perf_counter()
        self._last_created_at = 0.0

    def get_time(self) -> float:
        """Return Unix time, plus what a mock clock has gained on the real one."""
        gained = trio.current_time() - time.perf_counter() - self._clock_offset
        return time.time() + (gained if abs(gained) > 0.1 else 0)

    def build_create_change(
        self, id: str, owner: str | None, messages: Sequence[Message], chat: tuple[str, str] | None
    ) -> Change:
        now = self.get_time()
        if 0 <= self._last_created_at - now < 1:  # keep creation order, but follow a clock step
            now = math.nextafter(self._last_created_at, math.inf)
        self._last_created_at = now
        return changes.build_create_change(id, owner, messages, now, chat)

    async def get_session(self, session_id: str, user: str | None) -> SessionRecord:
        """Return the session as stored. Raises `NotFound` unless `user` owns it."""
        record = await self.store.get_session(session_id) if is_valid_id(session_id) else None
        if record is None or record.owner != user:
            raise NotFound("no such session")
        return record

    async def get_turn(self, record: SessionRecord, turn_id: str) -> TurnRecord | None:
        """Return that turn as of `record`."""
        if record.turn is None or record.turn.id == turn_id:
            return record.turn
        turn = await self.store.get_turn(record.id, turn_id)
        return turn if turn and turn.first_id < record.turn.first_id else None

    def iterate_pages(self, record: SessionRecord, start: int = 0) -> "_MessagePages":
        """Iterate over the history from index `start` of the message log, in stored order."""
        ranges = get_visible_ranges(record.superseded, start, record.message_count)
        return _MessagePages(self.store, record.id, ranges)

    def iterate_history(
        self, record: SessionRecord, last: int | None, *, includes_superseded: bool = False
    ) -> AsyncIterator[list[Message]]:
        """Iterate over the history or its `last` messages, with results directly after calls."""
        hidden = () if includes_superseded else record.superseded
        start = 0
        if last is not None:
            for first, stop in reversed(get_visible_ranges(hidden, 0, record.message_count)):
                start = max(first, stop - last)
                if not (last := last - (stop - start)):
                    break
        ranges = get_visible_ranges(hidden, start, record.message_count)
        marked = record.superseded if includes_superseded else ()
        return _OrderedPages(_MessagePages(self.store, record.id, ranges, marked))

    async def read_messages(self, record: SessionRecord, start: int = 0) -> list[Message]:
        return [message async for page in self.iterate_pages(record, start) for message in page]

    async def read_turn_messages(self, record: SessionRecord, turn: TurnRecord) -> list[Message]:
        messages: list[Message] = []
        async for page in self.iterate_pages(record, turn.first_message):
            messages += [message for message in page if message.turn_id == turn.id]
            if page[-1].turn_id != turn.id:
                break
        return messages

    async def find_user_message(self, record: SessionRecord, message_id: str) -> int:
        """Return the log index of the history's last user message with that id.

        Raises `NotFound` if there is none.
        """
        found, pages = None, self.iterate_pages(record)
        async for page in pages:
            for index, message in enumerate(page, pages.next_index - len(page)):
                if message.id == message_id and message.role == "user":
                    found = index
        if found is None:
            raise NotFound("rewind_to names no user message in this session")
        return found

    async def find_branch(
        self, record: SessionRecord, request: TurnRequest
    ) -> tuple[tuple[int, int], ...]:
        """Return the superseded ranges once `request` starts. Raises `NotFound`."""
        count = record.message_count
        if request.rewind_to is not None:
            index = await self.find_user_message(record, request.rewind_to)
            return supersede_from(record.superseded, index, count)
        if not request.continue_from:
            return (
                record.superseded if request.continue_from is None else supersede_from((), 0, count)
            )
        log = await self.read_messages(attrs.evolve(record, superseded=()))
        indexes = [
            i for i, m in enumerate(log) if m.role == "user" and m.id == request.continue_from
        ]
        if not indexes:
            raise NotFound("continue_from names no user message in this session")
        visible = [i for i in indexes if get_visible_ranges(record.superseded, i, i + 1)]
        index, superseded = (visible or indexes)[-1], record.superseded
        if not visible:  # go back to the branch as the message's turn found it
            turn_id = next((message.turn_id for message in log[index:] if message.turn_id), "")
            turn = await self.get_turn(record, turn_id)
            superseded = turn.superseded if turn else ()
        turn_id = log[index].turn_id or ""
        is_next = (
            i
            for i in range(index + 1, count)
            if (log[i].role == "user" and log[i].event_id is None)  # not a steering message
            or (turn_id and log[i].turn_id is None)
        )
        return supersede_from(superseded, next(is_next, count), count)

    async def find_state_key(
        self, record: SessionRecord, history: Sequence[Message], superseded: Sequence[object]
    ) -> str | None:
        """Return the key of the state that belongs to `history`, a branch of the session."""
        turn = record.turn
        if superseded != record.superseded:
            turn_id = next((m.turn_id for m in reversed(history) if m.turn_id), None)
            turn = await self.get_turn(record, turn_id) if turn_id else None
        return turn.state_key if turn else None

    async def read_superseded_results(
        self, record: SessionRecord
    ) -> list[tuple[ToolCall, Message]]:
        """Return the approved calls that may have run in messages that a rewind replaced."""
        if not record.superseded:
            return []
        results, calls = [], {}
        async for page in _MessagePages(self.store, record.id, list(record.superseded)):
            for message in page:
                calls.update({call.id: call for call in message.tool_calls})
                if message.decision == "approve" and message.status != "not_run":
                    call_id = message.tool_call_id or ""
                    call = calls.get(call_id) or ToolCall(call_id, message.name or "")
                    results.append((call, message))
        return results


class _MessagePages:
    def __init__(
        self,
        store: Store,
        session_id: str,
        ranges: list[tuple[int, int]],
        superseded: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Read `ranges` of the message log, and mark the messages that are in `superseded`."""
        self.next_index = 0
        self._store = store
        self._session_id = session_id
        self._ranges = ranges[::-1]
        self._superseded = superseded

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Message]:
        if not self._ranges:
            raise StopAsyncIteration
        start, stop = self._ranges[-1]
        page_stop = min(start + _PAGE_MESSAGES, stop)
        if not (page := await self._store.list_messages(self._session_id, start, page_stop)):
            raise NotFound("no such session")  # it was deleted after the first page
        self.next_index = start + len(page)
        self._ranges[-1:] = [(self.next_index, stop)] if self.next_index < stop else []
        for first, last in self._superseded:
            for index in range(max(first, start) - start, min(last, self.next_index) - start):
                page[index] = attrs.evolve(page[index], superseded=True)
        return page


class _OrderedPages:
    def __init__(self, pages: _MessagePages) -> None:
        self._pages = pages
        self._orderer = ResultOrderer()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Message]:
        async for page in self._pages:
            if ordered := self._orderer.order_page(page):
                return ordered
        if delayed := self._orderer.take_delayed():
            return delayed
        raise StopAsyncIteration
