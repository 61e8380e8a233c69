"""The sessions that have a turn, a reader or a waiting task on this node.

An idle session is only in the store.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from trioflux.core.frames import STOPPED
from trioflux.session.broadcaster import FrameBroadcaster
from trioflux.session.execution import TurnExecution
from trioflux.session.reader import Reader
from trioflux.tasks.timers import Wakeup

# How long readers get to take their last frames when their session or runtime goes away.
READER_CLOSE_TIMEOUT_SECONDS = 0.5


@attrs.define(eq=False)
class LiveSession:
    id: str
    owner: str | None = None
    # In the order in which they were requested.
    executions: list[TurnExecution] = attrs.Factory(list)
    readers: set[Reader] = attrs.Factory(set)
    # Tasks that wait for the session's record to change.
    waiters: set[Wakeup] = attrs.Factory(set)


class SessionRegistry:
    def __init__(self) -> None:
        self._sessions: dict[str, LiveSession] = {}

    def get(self, session_id: str) -> LiveSession | None:
        return self._sessions.get(session_id)

    def enter(self, session_id: str, owner: str | None) -> LiveSession:
        """Add an execution or a reader to the result before the next checkpoint."""
        live = self._get_or_create(session_id)
        live.owner = owner  # a deleted session's id may have been taken by another user
        return live

    def release(self, live: LiveSession) -> None:
        if not (live.executions or live.readers or live.waiters):
            del self._sessions[live.id]

    def list_readers(self) -> list[Reader]:
        return [reader for live in self._sessions.values() for reader in live.readers]

    def list_all_executions(self) -> list[TurnExecution]:
        return [execution for live in self._sessions.values() for execution in live.executions]

    def list_executions(self, session_id: str, user: str | None) -> list[TurnExecution]:
        live = self._sessions.get(session_id)
        return list(live.executions) if live and live.owner == user else []

    def find_execution(self, session_id: str, turn_id: str) -> TurnExecution | None:
        live = self._sessions.get(session_id)
        return next((e for e in live.executions if e.turn_id == turn_id), None) if live else None

    def find_broadcaster(self, session_id: str, turn_id: str) -> FrameBroadcaster | None:
        """Return the broadcaster that this node already has for a turn that has not ended."""
        if execution := self.find_execution(session_id, turn_id):
            return execution.broadcaster
        live = self._sessions.get(session_id)
        in_use = (reader.broadcaster for reader in live.readers) if live else ()
        return next((b for b in in_use if b.turn_id == turn_id and not b.has_ended), None)

    @contextmanager
    def watch(self, session_id: str) -> Iterator[Wakeup]:
        """Yield a `Wakeup` that each known change of the session triggers.

        Enter this before reading the session, so that no change is missed.
        """
        live = self._get_or_create(session_id)
        live.waiters.add(wakeup := Wakeup())
        try:
            yield wakeup
        finally:
            live.waiters.remove(wakeup)
            self.release(live)

    def wake_waiters(self, session_id: str) -> None:
        if live := self._sessions.get(session_id):
            for wakeup in live.waiters:
                wakeup.trigger()

    def close_deleted_session(self, session_id: str) -> None:
        if live := self._sessions.get(session_id):
            for execution in live.executions:
                execution.end(STOPPED)
                execution.disable_store_retries()
            for reader in live.readers:
                reader.broadcaster.fail(STOPPED)
                reader.evict_after(READER_CLOSE_TIMEOUT_SECONDS)
            self.wake_waiters(session_id)

    def _get_or_create(self, session_id: str) -> LiveSession:
        if (live := self._sessions.get(session_id)) is None:
            live = self._sessions[session_id] = LiveSession(session_id)
        return live
