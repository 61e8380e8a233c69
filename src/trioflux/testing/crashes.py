"""Simulates the death of a process at a chosen commit."""

import copy
from collections import deque
from collections.abc import Iterable

import attrs
import trio

from trioflux.core.frames import Chunk
from trioflux.core.records import Change, SessionRecord
from trioflux.stores.memory import MemoryStore


@attrs.frozen(kw_only=True)
class Crash:
    """A point at which `run_agent` kills the runtime, and continues the turn in a new one.

    Args:
        at_commit: The index of the commit that is lost, counted from 0 within the input's turn.
        after_frames: The first commit after this many of the turn's frames are stored is lost.

    Raises:
        ValueError: Unless exactly one argument is given.
    """

    at_commit: int | None = None
    after_frames: int | None = None

    def __attrs_post_init__(self) -> None:
        if (self.at_commit is None) == (self.after_frames is None):
            raise ValueError("Crash takes exactly one of at_commit and after_frames")


class CrashSchedule:
    """Counts one turn's commits and frames, over all of its attempts."""

    def __init__(self, crashes: Iterable[Crash] = ()) -> None:
        self.pending = deque(crashes)
        self.commit_count = 0
        self.frame_count = 0

    def take_due_crash(self) -> Crash | None:
        """Remove and return the next crash, if it precedes the next commit."""
        if not self.pending:
            return None
        crash = self.pending[0]
        if crash.at_commit is not None:
            is_due = self.commit_count >= crash.at_commit
        else:
            is_due = self.frame_count >= (crash.after_frames or 0)
        return self.pending.popleft() if is_due else None


class CrashableStore(MemoryStore):
    """At a crash, it copies its data to `successor`, and blocks writes until `discarded` is set.

    The crashed runtime then closes normally, but nothing that it writes reaches `successor`.
    """

    def __init__(self, *, is_persistent: bool) -> None:
        super().__init__()
        self._data_attributes = list(vars(self))
        self.is_persistent = is_persistent
        self.schedule = CrashSchedule()
        self.successor: CrashableStore | None = None
        self.crashed = trio.Event()
        self.discarded = trio.Event()

    async def write(self, change: Change) -> bool:
        await self._begin_commit(change.session.id, change.chunk)
        return await super().write(change)

    async def append(self, session: SessionRecord, chunk: Chunk) -> bool:
        await self._begin_commit(session.id, chunk)
        return await super().append(session, chunk)

    async def _begin_commit(self, session_id: str, chunk: Chunk | None) -> None:
        if self.successor is None and self.schedule.take_due_crash():
            self.successor = CrashableStore(is_persistent=True)
            data = {name: getattr(self, name) for name in self._data_attributes}
            vars(self.successor).update(copy.deepcopy(data), schedule=self.schedule)
            self.crashed.set()
        if self.successor:
            await self.discarded.wait()
            return
        self.schedule.commit_count += 1
        if chunk and (session := self._sessions.get(session_id)):
            self.schedule.frame_count += chunk.last_id - session.last_id
