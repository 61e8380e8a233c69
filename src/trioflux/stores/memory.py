"""A store in this process's memory."""

import bisect
import heapq
from collections import Counter
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from operator import attrgetter
from typing import TypeVar

import attrs
from trio.lowlevel import checkpoint

from trioflux.core.errors import Unavailable
from trioflux.core.frames import Chunk
from trioflux.core.limits import Limits
from trioflux.core.messages import Message
from trioflux.core.records import (
    Change,
    FileRecord,
    SessionRecord,
    TurnRecord,
    decode_message,
    encode_message,
)
from trioflux.stores.base import (
    READ_BYTES,
    RECORD_BYTES,
    SWEEP_COUNT,
    SessionOrder,
    Store,
    StoreConfig,
    require_quota,
)

T = TypeVar("T")

# About what Python spends on a chunk or a message beside its bytes.
_ITEM_BYTES = 128

_get_last_id = attrgetter("last_id")


@attrs.define
class _Session:
    # As last written, so its `last_id` may be behind.
    record: SessionRecord
    last_id: int = 0
    quota_bytes: int = 0
    # Memory that the quotas do not count.
    other_bytes: int = 0
    turns: dict[str, TurnRecord] = attrs.Factory(dict)
    turn_starts: list[tuple[int, str]] = attrs.Factory(list)
    chunks: list[Chunk] = attrs.Factory(list)
    # Encoded, so that nothing an agent does to its history reaches the stored one.
    messages: list[bytes] = attrs.Factory(list)
    entries: dict[str, bytes] = attrs.Factory(dict)
    file_ids: set[str] = attrs.Factory(set)

    def get_record(self) -> SessionRecord:
        if self.record.last_id == self.last_id:
            return self.record
        return attrs.evolve(self.record, last_id=self.last_id)


@attrs.define
class _File:
    record: FileRecord
    quota_bytes: int = 0
    parts: dict[int, bytes] = attrs.Factory(dict)
    session_ids: set[str] = attrs.Factory(set)


class MemoryStore(Store):
    """Past `max_memory_bytes` it refuses new sessions, turns and files; running turns finish."""

    is_persistent = False

    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}
        self._sessions_by_owner: dict[str | None, dict[str, _Session]] = {}
        self._files: dict[str, _File] = {}
        self._frame_expiries: list[tuple[float, str, str]] = []
        self._total_bytes = 0
        self._user_bytes = Counter[str | None]()
        self._limits = Limits()
        self._node = ""

    def open(self, config: StoreConfig) -> AbstractAsyncContextManager[object]:
        self._limits, self._node = config.limits, config.node
        return nullcontext()

    async def check_writable(self) -> None:
        self._require_capacity()

    async def write(self, change: Change) -> bool:
        if change.creates:
            await checkpoint()
        record, session = change.session, self._sessions.get(change.session.id)
        if session and _is_applied(change, session.record):
            return True
        if not (_meets_expectations(change, session) if session else change.creates):
            return False
        is_new, session = session is None, session or _Session(record)
        messages = [encode_message(message) for message in change.messages]
        growth = _compute_growth(change, session, messages)
        if is_new or _adds_turn(change, session):
            self._require_capacity()
            growth += RECORD_BYTES
        if change.checks_quota:
            user_bytes = self._user_bytes[record.owner] + growth
            require_quota(self._limits, record.owner, session.quota_bytes + growth, user_bytes)
        self._sessions[record.id] = session
        self._sessions_by_owner.setdefault(record.owner, {})[record.id] = session
        self._add_quota_bytes(session, growth)
        self._apply(change, session, messages)
        return True

    async def append(self, session: SessionRecord, chunk: Chunk) -> bool:
        stored = self._sessions.get(session.id)
        if stored is None or stored.record.version != session.version:
            return False
        if chunk.last_id > stored.last_id:
            self._add_chunk(stored, chunk)
        return True

    async def get_session(self, session_id: str) -> SessionRecord | None:
        await checkpoint()
        session = self._sessions.get(session_id)
        return session.get_record() if session else None

    async def list_sessions(
        self,
        owner: str | None,
        limit: int,
        before: tuple[float, str] | None = None,
        order: SessionOrder = "created",
    ) -> list[SessionRecord]:
        await checkpoint()
        get_key = attrgetter(f"record.{order}_at", "record.id")
        sessions = self._sessions_by_owner.get(owner, {}).values()
        earlier = (each for each in sessions if before is None or get_key(each) < before)
        return [session.get_record() for session in heapq.nlargest(limit, earlier, get_key)]

    async def scan_sessions(
        self, limit: int, after: tuple[float, str] | None = None
    ) -> list[SessionRecord]:
        await checkpoint()
        get_key = attrgetter("record.updated_at", "record.id")
        later = (each for each in self._sessions.values() if after is None or get_key(each) > after)
        return [session.get_record() for session in heapq.nsmallest(limit, later, get_key)]

    async def list_orphaned_sessions(self) -> list[str]:
        return [
            id
            for id, session in self._sessions.items()
            if {session.record.running_node, session.record.control.queue_node} - {None, self._node}
        ]

    async def delete_session(self, session_id: str) -> None:
        if session := self._sessions.pop(session_id, None):
            self._add_quota_bytes(session, -session.quota_bytes)
            self._total_bytes -= session.other_bytes
            del self._sessions_by_owner[owner := session.record.owner][session_id]
            if not self._sessions_by_owner[owner]:
                del self._sessions_by_owner[owner]
            for file_id in session.file_ids & self._files.keys():
                self._files[file_id].session_ids.discard(session_id)
                if not self._files[file_id].session_ids:
                    await self.delete_file(file_id)

    async def get_turn(self, session_id: str, turn_id: str) -> TurnRecord | None:
        session = self._sessions.get(session_id)
        return session.turns.get(turn_id) if session else None

    async def find_turn_by_event_id(self, session_id: str, event_id: int) -> TurnRecord | None:
        session = self._sessions.get(session_id)
        if session and (index := bisect.bisect(session.turn_starts, (event_id + 1,))):
            return session.turns[session.turn_starts[index - 1][1]]
        return None

    async def list_messages(self, session_id: str, start: int, stop: int) -> list[Message]:
        await checkpoint()
        encoded = session.messages if (session := self._sessions.get(session_id)) else []
        return list(map(decode_message, _take_page(encoded[start:stop], len)))

    async def get_entry(self, session_id: str, key: str) -> bytes | None:
        return session.entries.get(key) if (session := self._sessions.get(session_id)) else None

    async def list_entries(self, session_id: str, after: str = "") -> list[tuple[str, bytes]]:
        entries = session.entries if (session := self._sessions.get(session_id)) else {}
        later = sorted(item for item in entries.items() if item[0] > after)
        return _take_page(later, lambda item: len(item[1]))

    async def read_chunks(self, session_id: str, after: int, until: int) -> list[Chunk]:
        chunks = session.chunks if (session := self._sessions.get(session_id)) else []
        start, stop = (bisect.bisect(chunks, id, key=_get_last_id) for id in (after, until))
        copies = (chunks[index].copy_without_cache() for index in range(start, stop))
        return _take_page(copies, lambda chunk: len(chunk.data))

    async def delete_expired_frames(
        self, now: float, keep: Container[tuple[str, str]]
    ) -> float | None:
        await checkpoint()
        expiries, kept, cleared_count = self._frame_expiries, [], 0
        while expiries and expiries[0][0] <= now and cleared_count < SWEEP_COUNT:
            expiry = heapq.heappop(expiries)
            if expiry[1:] in keep:
                kept.append(expiry)
            else:
                self._delete_frames(*expiry)
                cleared_count += 1
        next_expiry = expiries[0][0] if expiries else None
        for expiry in kept:
            heapq.heappush(expiries, expiry)
        return next_expiry

    async def write_file(self, record: FileRecord, part: bytes | None = None) -> None:
        await checkpoint()
        file, index = self._files.get(record.id) or _File(record), record.part_count - 1
        growth = 0 if file.quota_bytes else RECORD_BYTES
        if part is not None:
            growth += len(part) - len(file.parts.get(index, b""))
        if growth > 0:
            self._require_capacity()
            require_quota(self._limits, record.owner, 0, self._user_bytes[record.owner] + growth)
        self._files[record.id], file.record = file, record
        self._add_quota_bytes(file, growth)
        if part is not None:
            file.parts[index] = part

    async def get_file(self, file_id: str) -> FileRecord | None:
        return file.record if (file := self._files.get(file_id)) else None

    async def read_file_part(self, file_id: str, index: int) -> bytes | None:
        await checkpoint()
        return file.parts.get(index) if (file := self._files.get(file_id)) else None

    async def list_files(self, owner: str | None, limit: int, after: str = "") -> list[FileRecord]:
        records = (file.record for file in self._files.values())
        later = (record for record in records if record.owner == owner and record.id > after)
        return heapq.nsmallest(limit, later, attrgetter("id"))

    async def delete_file(self, file_id: str) -> None:
        if file := self._files.pop(file_id, None):
            self._add_quota_bytes(file, -file.quota_bytes)

    async def delete_expired_files(self, now: float) -> float | None:
        unused = [file.record for file in self._files.values() if not file.session_ids]
        for record in unused:
            if record.expires_at <= now:
                await self.delete_file(record.id)
        return min((each.expires_at for each in unused if each.expires_at > now), default=None)

    def _require_capacity(self) -> None:
        if self._total_bytes >= (limit := self._limits.max_memory_bytes):
            raise Unavailable(
                f"the memory store is full (max_memory_bytes is {limit}):"
                " delete sessions, or use a store on disk"
            )

    def _apply(self, change: Change, session: _Session, messages: list[bytes]) -> None:
        record = change.session if change.writes_record else session.record
        control = (change.session if change.writes_control else session.record).control
        if change.writes_record:
            if turn := record.turn:
                if turn.id not in session.turns:
                    session.turn_starts.append((turn.first_id, turn.id))
                session.turns[turn.id] = turn
                if turn.expires_at is not None:
                    heapq.heappush(self._frame_expiries, (turn.expires_at, record.id, turn.id))
            session.messages[change.first_message :] = messages
            self._add_other_bytes(session, _ITEM_BYTES * len(messages))
            session.last_id = record.last_id
            if change.chunk:
                self._add_chunk(session, change.chunk)
        session.record = (
            record if record.control is control else attrs.evolve(record, control=control)
        )
        for key, value in change.entries.items():
            if value is None:
                session.entries.pop(key, None)
            else:
                session.entries[key] = value
        for file_id in self._files.keys() & change.file_ids:
            session.file_ids.add(file_id)
            self._files[file_id].session_ids.add(record.id)

    def _add_chunk(self, session: _Session, chunk: Chunk) -> None:
        session.chunks.append(chunk.copy_without_cache())
        session.last_id = chunk.last_id
        self._add_other_bytes(session, len(chunk.data) + _ITEM_BYTES)

    def _delete_frames(self, expires_at: float, session_id: str, turn_id: str) -> None:
        session = self._sessions.get(session_id)
        turn = session.turns.get(turn_id) if session else None
        if session and turn and turn.last_id and turn.expires_at == expires_at:
            start = bisect.bisect_left(session.chunks, turn.first_id, key=_get_last_id)
            stop = bisect.bisect(session.chunks, turn.last_id, key=_get_last_id)
            size = sum(len(chunk.data) + _ITEM_BYTES for chunk in session.chunks[start:stop])
            self._add_other_bytes(session, -size)
            del session.chunks[start:stop]

    def _add_quota_bytes(self, item: _Session | _File, size: int) -> None:
        item.quota_bytes += size
        self._total_bytes += size
        self._user_bytes[owner := item.record.owner] += size
        if not self._user_bytes[owner]:
            del self._user_bytes[owner]

    def _add_other_bytes(self, session: _Session, size: int) -> None:
        session.other_bytes += size
        self._total_bytes += size


def _is_applied(change: Change, stored: SessionRecord) -> bool:
    if change.writes_record:
        return stored.version == change.session.version
    return stored.control.version == change.session.control.version


def _meets_expectations(change: Change, session: _Session) -> bool:
    stored = session.record.version, session.last_id
    if change.writes_record and stored != (change.expected_version, change.expected_last_id):
        return False
    return change.expected_control_version in (None, session.record.control.version)


def _adds_turn(change: Change, session: _Session) -> bool:
    turn = change.session.turn
    return change.writes_record and turn is not None and turn.id not in session.turns


def _compute_growth(change: Change, session: _Session, messages: list[bytes]) -> int:
    replaced = session.messages[change.first_message :] if change.writes_record else []
    replaced += [session.entries.get(key, b"") for key in change.entries]
    added = [*messages, *(value or b"" for value in change.entries.values())]
    return sum(map(len, added)) - sum(map(len, replaced))


def _take_page(items: Iterable[T], get_size: Callable[[T], int]) -> list[T]:
    page, size = [], 0
    for item in items:
        page.append(item)
        if (size := size + get_size(item)) >= READ_BYTES:
            break
    return page
