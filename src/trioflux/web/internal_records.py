"""Small records that the service shares between nodes, stored as sessions that no user owns."""

import time

import attrs

from trioflux.core.records import Change, SessionControl, SessionRecord
from trioflux.core.requests import generate_id
from trioflux.stores import Store

_PAGE_SIZE = 500


@attrs.frozen
class InternalRecords:
    """Text values by key. They bypass the runtime, so no user's limits count them.

    Every method raises `StoreError` if the store fails.
    """

    _store: Store
    _namespace: str

    @property
    def _owner(self) -> str:
        # Access control accepts only printable user names, so no user can have this one.
        return f"\x1f{self._namespace}"

    async def put(self, key: str, value: str = "") -> None:
        """Store `value` under `key`, unless a concurrent call does so first."""
        now, existing = time.time(), await self._store.get_session(key)
        if existing is None or existing.owner == self._owner:
            created_at = existing.created_at if existing else now
            control = SessionControl(generate_id(), title=value)
            change = Change(
                session=SessionRecord(key, self._owner, generate_id(), created_at, now, control),
                expected_version=existing.version if existing else None,
                expected_control_version=existing.control.version if existing else None,
            )
            await self._store.write(change)

    async def get(self, key: str, max_age_seconds: float = float("inf")) -> str | None:
        """Return the value under `key`, or None if none was put within `max_age_seconds`."""
        record = await self._store.get_session(key)
        if record is None or record.owner != self._owner:
            return None
        return record.control.title if time.time() - record.updated_at <= max_age_seconds else None

    async def delete(self, key: str) -> None:
        """Remove the record under `key`, if there is one."""
        await self._store.delete_session(key)

    async def delete_expired(self, max_age_seconds: float) -> None:
        """Remove the records that were last put over `max_age_seconds` ago."""
        cutoff = time.time() - max_age_seconds
        cursor = cutoff, ""
        while records := await self._store.list_sessions(self._owner, _PAGE_SIZE, cursor):
            for record in records:
                if record.updated_at < cutoff:
                    await self._store.delete_session(record.id)
            cursor = records[-1].created_at, records[-1].id
