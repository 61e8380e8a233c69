"""The interface of a store. `tests/stores/test_contract.py` checks every store against it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import Literal

import attrs

from trioflux.core.errors import TooLarge
from trioflux.core.frames import Chunk
from trioflux.core.limits import Limits
from trioflux.core.messages import Message
from trioflux.core.records import Change, FileRecord, SessionRecord, TurnRecord
from trioflux.stores.coordinator import Coordinator, Notification

SessionOrder = Literal["created", "updated"]

# About the most that one paged read returns.
READ_BYTES = 256 * 1024
# The most turns or files that one call of a `delete_expired_*` method clears.
SWEEP_COUNT = 100
# What the record of a session, a turn or a file counts for in the quotas. Messages, entries and
# files' parts count for their bytes, and frames for nothing, since they expire.
RECORD_BYTES = 1024


def build_quota_error(limits: Limits, *, is_user_quota: bool) -> TooLarge:
    """Return the error for a write past `max_user_bytes`, or else past `max_session_bytes`."""
    if is_user_quota:
        return TooLarge(
            f"the user's sessions would exceed max_user_bytes ({limits.max_user_bytes}):"
            " delete a session"
        )
    return TooLarge(
        f"the session would exceed max_session_bytes ({limits.max_session_bytes}):"
        " start a new session"
    )


def require_quota(limits: Limits, owner: str | None, session_bytes: int, user_bytes: int) -> None:
    """Raise `TooLarge` if the sizes that a write would leave exceed `limits`."""
    if session_bytes > limits.max_session_bytes:
        raise build_quota_error(limits, is_user_quota=False)
    if owner is not None and user_bytes > limits.max_user_bytes:
        raise build_quota_error(limits, is_user_quota=True)


@attrs.frozen
class StoreConfig:
    """What a store needs to know of the runtime that opens it."""

    node: str
    limits: Limits
    on_notification: Callable[[Notification], None]


class Store(ABC):
    """Sessions, their histories, their frames and their files.

    Each call is atomic, and sees every call that returned before it began. A failure raises
    `StoreError`. A write that fails or is cancelled may have been applied, and is safe to repeat.
    """

    coordinator = Coordinator()
    is_persistent = True
    """Whether it outlives the process, so that a turn can continue in another."""

    @abstractmethod
    def open(self, config: StoreConfig) -> AbstractAsyncContextManager[object]:
        """Own the store's tasks, connections and lease. Raises `ConfigError` if it is unusable."""

    @abstractmethod
    async def check_writable(self) -> None:
        """Raise `StoreError` if the store could not take a write."""

    # Sessions

    @abstractmethod
    async def write(self, change: Change) -> bool:
        """Apply `change` whole, and return true; or return false if its expectations fail.

        Each expected version must be the stored one. A write of the record also needs the stored
        last id to be `expected_last_id`, and saves its `turn`, `messages` and `chunk`. If the
        stored version of the record, or in a write of only the control the control's, is the
        change's own, it was applied before and counts as applied.

        Raises `TooLarge` if `change.checks_quota` and the result would exceed a quota.
        """

    @abstractmethod
    async def append(self, session: SessionRecord, chunk: Chunk) -> bool:
        """Add the next frames of an active turn. False if the version is no longer `session`'s."""

    @abstractmethod
    async def get_session(self, session_id: str) -> SessionRecord | None:
        """Return the session with its control, and with a `last_id` that counts appended frames."""

    @abstractmethod
    async def list_sessions(
        self,
        owner: str | None,
        limit: int,
        before: tuple[float, str] | None = None,
        order: SessionOrder = "created",
    ) -> list[SessionRecord]:
        """Return the owner's sessions in descending order of (`created_at` or `updated_at`, id)."""

    @abstractmethod
    async def scan_sessions(
        self, limit: int, after: tuple[float, str] | None = None
    ) -> list[SessionRecord]:
        """Return all owners' sessions in ascending order of (`updated_at`, id)."""

    @abstractmethod
    async def list_orphaned_sessions(self) -> list[str]:
        """Return the ids of sessions whose `running_node` or `control.queue_node` has no lease.

        A shared store adds this node's own: if it has dropped a turn, no other node would end it.
        """

    @abstractmethod
    async def delete_session(self, session_id: str) -> None:
        """Remove all of a session, and the files that only it refers to."""

    # The parts of a session

    @abstractmethod
    async def get_turn(self, session_id: str, turn_id: str) -> TurnRecord | None: ...

    @abstractmethod
    async def find_turn_by_event_id(self, session_id: str, event_id: int) -> TurnRecord | None:
        """Return the last turn whose first id is at most `event_id`."""

    @abstractmethod
    async def list_messages(self, session_id: str, start: int, stop: int) -> list[Message]:
        """Return the start of that slice of the message log: about `READ_BYTES`, or one message."""

    @abstractmethod
    async def get_entry(self, session_id: str, key: str) -> bytes | None: ...

    @abstractmethod
    async def list_entries(self, session_id: str, after: str = "") -> list[tuple[str, bytes]]:
        """Return the first entries with keys above `after`: about `READ_BYTES`, or one entry."""

    @abstractmethod
    async def read_chunks(self, session_id: str, after: int, until: int) -> list[Chunk]:
        """Return the first chunks with frames above `after`, up to the one that ended at `until`.

        A store may have joined a turn's chunks, so the first can begin at or below `after`.
        """

    @abstractmethod
    async def delete_expired_frames(
        self, now: float, keep: Collection[tuple[str, str]]
    ) -> float | None:
        """Remove the frames of some expired turns, except the (session id, turn id) in `keep`.

        Returns when there will be more to remove: `now` or earlier if there already is.
        """

    # Files

    @abstractmethod
    async def write_file(self, record: FileRecord, part: bytes | None = None) -> None:
        """Create or replace a file's record. `part` is stored as its part `part_count - 1`.

        Raises `TooLarge` if a new file or part would exceed the owner's `max_user_bytes`.
        """

    @abstractmethod
    async def get_file(self, file_id: str) -> FileRecord | None: ...

    @abstractmethod
    async def read_file_part(self, file_id: str, index: int) -> bytes | None: ...

    @abstractmethod
    async def list_files(self, owner: str | None, limit: int, after: str = "") -> list[FileRecord]:
        """Return the owner's files with ids above `after`, in ascending order of id."""

    @abstractmethod
    async def delete_file(self, file_id: str) -> None:
        """Remove a file, even if sessions refer to it."""

    @abstractmethod
    async def delete_expired_files(self, now: float) -> float | None:
        """Remove some expired files that no session refers to. Returns when there will be more."""
