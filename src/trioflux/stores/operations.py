"""An operator's tasks on any store, without a runtime."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from trioflux.core.errors import ConfigError
from trioflux.core.limits import Limits
from trioflux.core.records import SessionRecord
from trioflux.core.requests import generate_id
from trioflux.stores import Store, StoreSpec, choose_store
from trioflux.stores.base import StoreConfig
from trioflux.stores.coordinator import Notification

PAGE_COUNT = 100


async def delete_user(
    spec: StoreSpec, user: str, on_progress: Callable[[], object] = lambda: None
) -> tuple[int, int]:
    """Delete the sessions and files of `user` from the store `spec`, and return both counts.

    `on_progress` is called after each deletion. Raises `ConfigError` or `StoreError`.
    """
    if not user:
        raise ConfigError("user must not be empty")
    session_count, file_count = 0, 0
    async with open_store(spec) as store:
        while files := await store.list_files(user, PAGE_COUNT):
            for file in files:
                await store.delete_file(file.id)
                file_count += 1
                on_progress()
        while records := await store.list_sessions(user, PAGE_COUNT):
            for record in records:
                await store.delete_session(record.id)
                if (turn := record.active_turn) and turn.node:
                    store.coordinator.notify(turn.node, Notification("stop", record.id, turn.id))
                store.coordinator.notify(None, Notification("deleted", record.id))
                session_count += 1
                on_progress()
    return session_count, file_count


async def visit_sessions(spec: StoreSpec, on_session: Callable[[SessionRecord], object]) -> None:
    """Call `on_session` for every session in the store `spec`, least recently used first.

    Raises `ConfigError` or `StoreError`.
    """
    after = None
    async with open_store(spec) as store:
        while records := await store.scan_sessions(PAGE_COUNT, after):
            for record in records:
                on_session(record)
            after = records[-1].updated_at, records[-1].id


@asynccontextmanager
async def open_store(spec: StoreSpec) -> AsyncIterator[Store]:
    """Open the store `spec` without a user quota, since a server's limits are not known here."""
    store, failure = choose_store(spec), None
    limits = Limits(max_user_bytes=2**53)
    async with store.open(StoreConfig(generate_id(), limits, lambda notification: None)):
        try:
            yield store
        except Exception as error:  # the store's nursery would wrap it in an ExceptionGroup
            failure = error
    if failure:
        raise failure
