"""Writes the contents of a store as an export."""

from collections.abc import Callable
from typing import BinaryIO

import attrs
import trio

from trioflux.core.errors import StoreError
from trioflux.core.files import is_file_id
from trioflux.core.records import QUEUED_REQUEST_PREFIX, SessionRecord, decode_request
from trioflux.stores import Store, StoreSpec
from trioflux.stores.operations import PAGE_COUNT, open_store
from trioflux.stores.transfer import format as items
from trioflux.stores.transfer.format import write_item


async def export_store(
    spec: StoreSpec, output: BinaryIO, on_progress: Callable[[], object] = lambda: None
) -> tuple[int, int]:
    """Write the sessions and files of the store `spec` to `output`, and return both counts.

    `on_progress` is called after each session and file. Raises `ConfigError`, `OSError`, or
    `StoreError`, which includes a session that changes while it is read.
    """
    session_count, file_count, after = 0, 0, None
    exported_owners: set[str | None] = set()
    async with open_store(spec) as store:
        await trio.to_thread.run_sync(output.write, items.HEADER + b"\n")
        while records := await store.scan_sessions(PAGE_COUNT, after):
            for record in records:
                if record.version.startswith(items.PARTIAL_VERSION_PREFIX):
                    continue
                if record.owner not in exported_owners:
                    exported_owners.add(record.owner)
                    file_count += await _export_files(store, output, record.owner, on_progress)
                await _export_session(store, output, record)
                session_count += 1
                on_progress()
            after = records[-1].updated_at, records[-1].id
        await write_item(output, items.End(session_count))
        await trio.to_thread.run_sync(output.flush)
    return session_count, file_count


async def _export_files(
    store: Store, output: BinaryIO, owner: str | None, on_progress: Callable[[], object]
) -> int:
    file_count, after = 0, ""
    while records := await store.list_files(owner, PAGE_COUNT, after):
        for record in records:
            if not record.is_complete:
                continue
            await write_item(output, items.FileStart(record))
            for index in range(record.part_count):
                if (part := await store.read_file_part(record.id, index)) is None:
                    raise _build_change_error(f"file {record.id!r}")
                await write_item(output, items.FilePart(part))
            await write_item(output, items.FileEnd())
            file_count += 1
            on_progress()
        after = records[-1].id
    return file_count


async def _export_session(store: Store, output: BinaryIO, record: SessionRecord) -> None:
    # A provisional gap lies above `last_id`, and concerns only the store that reports it.
    id_gaps = tuple(gap for gap in record.id_gaps if gap[1] <= record.last_id)
    await write_item(output, items.SessionStart(attrs.evolve(record, id_gaps=id_gaps)))
    # `Store` does not list a session's references, so they are derived as the runtime made them.
    file_ids = set(record.turn.request.file_ids if record.turn and record.turn.request else ())
    index, key = 0, ""
    while messages := await store.list_messages(record.id, index, record.message_count):
        await write_item(output, items.Messages(messages))
        file_ids.update(id for each in messages for id in each.attachment_ids if is_file_id(id))
        if (index := index + len(messages)) >= record.message_count:
            break
    while entries := await store.list_entries(record.id, key):
        await write_item(output, items.Entries(dict(entries)))
        for key, value in entries:
            if key.startswith(QUEUED_REQUEST_PREFIX):
                file_ids.update(decode_request(value).file_ids)
    await _export_turns(store, output, record)
    latest = await store.get_session(record.id)
    if latest is None or (latest.version, latest.control) != (record.version, record.control):
        raise _build_change_error(f"session {record.id!r}")
    await write_item(output, items.SessionEnd(sorted(file_ids)))


async def _export_turns(store: Store, output: BinaryIO, record: SessionRecord) -> None:
    # Turns can only be enumerated backwards, and an import needs them in ascending order.
    first_ids = [record.turn.first_id] if record.turn else []
    while first_ids and (turn := await store.find_turn_by_event_id(record.id, first_ids[-1] - 1)):
        first_ids.append(turn.first_id)
    while first_ids:
        first_id = first_ids.pop()
        cursor, until = first_id - 1, first_ids[-1] - 1 if first_ids else record.last_id
        while cursor < until and (chunks := await store.read_chunks(record.id, cursor, until)):
            for chunk in chunks:
                if chunk.data:  # an import leaves empty chunks in place of missing frames
                    rest = chunk.slice_after(cursor)
                    await write_item(output, items.Frames(rest.first_id, rest.last_id, rest.data))
                cursor = chunk.last_id
        if first_ids and (turn := await store.find_turn_by_event_id(record.id, first_id)):
            await write_item(output, items.PastTurn(turn))


def _build_change_error(subject: str) -> StoreError:
    return StoreError(f"{subject} changed during the export: stop the servers and repeat it")
