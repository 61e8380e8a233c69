"""What the sessions of one runtime share."""

from math import inf

import attrs
import trio

from trioflux.core.limits import Limits
from trioflux.core.records import SessionRecord
from trioflux.runtime.admission import Admission
from trioflux.runtime.files import Files
from trioflux.runtime.registry import SessionRegistry
from trioflux.runtime.reports import Reporter
from trioflux.runtime.repository import SessionRepository
from trioflux.runtime.retention import RetentionSweeper
from trioflux.session.agent import AgentAttributes
from trioflux.session.execution import TurnTimings
from trioflux.session.turn import Agent
from trioflux.stores.base import Store
from trioflux.stores.coordinator import Notification
from trioflux.tasks.resources import Resources
from trioflux.tasks.timers import TimerQueue, Wakeup

# Notifications can be lost, so a task that waits for one also polls the store.
_POLLS_PER_LEASE = 10


@attrs.frozen(kw_only=True)
class Node:
    id: str
    agent: Agent
    agent_attributes: AgentAttributes
    limits: Limits
    # The parent of every session nursery.
    nursery: trio.Nursery
    repository: SessionRepository
    registry: SessionRegistry
    admission: Admission
    reporter: Reporter
    retention: RetentionSweeper
    files: Files
    # Makes the recovery task look for orphaned turns.
    recovery_wakeup: Wakeup
    resources: Resources
    timers: TimerQueue
    # False for `one_shot`, which has a memory store of its own.
    keeps_sessions: bool = True

    @property
    def store(self) -> Store:
        return self.repository.store

    @property
    def is_resumable(self) -> bool:
        return self.agent_attributes.resumable and self.store.is_persistent

    @property
    def poll_seconds(self) -> float:
        is_shared = self.store.coordinator.is_shared
        return self.limits.lease_seconds / _POLLS_PER_LEASE if is_shared else inf

    def notify_change(self, session_id: str) -> None:
        """Wake the tasks on every node that wait for the session to change."""
        self.registry.wake_waiters(session_id)
        self.store.coordinator.notify(None, Notification("changed", session_id))

    def announce_orphan(self, session_id: str) -> None:
        """Have some node continue a turn that this one has handed over."""
        self.recovery_wakeup.trigger()
        self.registry.wake_waiters(session_id)
        self.store.coordinator.notify(None, Notification("orphaned", session_id))

    def announce_turn_end(self, record: SessionRecord, timings: TurnTimings | None = None) -> None:
        """Call after storing the terminal frame of `record`'s latest turn."""
        turn = record.turn
        assert turn and turn.ending and turn.expires_at is not None
        self.notify_change(record.id)
        if self.keeps_sessions:
            self.retention.schedule_sweep(turn.expires_at)
        self.reporter.report_turn(record, turn.ending.reason, turn.usage, timings or TurnTimings())
