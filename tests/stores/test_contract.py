"""The contract of `trioflux.stores.base.Store`, checked against every store."""

import math
from contextlib import ExitStack

import attrs
import pytest
import trio

from support.postgres_server import create_database
from support.records import (
    build_change,
    build_chunk,
    build_config,
    build_create_change,
    build_end_change,
    build_start_change,
    start_session,
    write_change,
    write_turn,
)
from support.redis_server import RedisServer
from trioflux.core.control_changes import build_control_change
from trioflux.core.errors import TooLarge
from trioflux.core.frames import Chunk
from trioflux.core.messages import Message, ToolCall
from trioflux.core.records import FileRecord, QueuedTurn
from trioflux.stores import choose_store
from trioflux.stores.base import READ_BYTES, SWEEP_COUNT

UNUSUAL_IDS = ["a b", "a:b", "A B", "*", "{x}", "%", "0", "00", "第三 🎈", "'\"\\", "x" * 200]


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def spec(request, tmp_path):
    with ExitStack() as stack:
        if request.param == "redis":
            yield stack.enter_context(RedisServer()).url
        elif request.param == "postgres":
            yield stack.enter_context(create_database()).url
        else:
            yield "memory" if request.param == "memory" else tmp_path / "store.db"


@pytest.fixture
async def store(spec):
    store = choose_store(spec)
    async with store.open(build_config()):
        yield store


def build_messages(*texts):
    return [Message("user", text, id=text) for text in texts]


async def read_event_ids(store, after=0, until=10**9, id="s"):
    chunks = [item.slice_after(after) for item in await store.read_chunks(id, after, until)]
    found = [int(frame.event_id) for item in chunks for frame in item.decode_frames()]
    assert found == [n for item in chunks for n in range(item.first_id, item.last_id + 1)]
    return found


async def test_an_unknown_session_has_nothing(store):
    assert await store.get_session("s") is None
    assert await store.get_turn("s", "t") is None
    assert await store.find_turn_by_event_id("s", 1) is None
    assert await store.read_chunks("s", 0, 9) == []
    assert await store.list_messages("s", 0, 9) == []
    assert await store.list_sessions(None, 9, None) == []
    assert await store.list_orphaned_sessions() == []
    assert await store.delete_expired_frames(1e12, set()) is None
    assert not await store.append(build_create_change().session, build_chunk(1, "a"))
    assert not await store.write(build_start_change(build_create_change().session))
    assert not await store.coordinator.is_alive("elsewhere")
    await store.delete_session("s")
    await store.check_writable()


async def test_records_and_messages_round_trip(store):
    call = ToolCall("c", "look", {"big": 2**63 - 1, "small": 0.1, "none": None, "empty": [{}]})
    history = [Message("user", "第三\0\r\n\u2028🎈"), Message("assistant", "", tool_calls=(call,))]
    record = await write_change(
        store, build_create_change(owner="é", at=1799172000.1234567, messages=history)
    )
    record = await write_change(store, build_change(record, open_calls=(call,), text_after=7))
    assert await store.get_session("s") == record
    assert await store.list_messages("s", 0, 2) == history


async def test_an_id_is_created_once(store):
    first = await write_change(store, build_create_change())
    assert not await store.write(build_create_change(owner="other"))
    assert await store.get_session("s") == first
    assert await store.list_sessions("other", 9, None) == []


async def test_of_concurrent_writes_exactly_one_is_applied(store):
    record, winners = await write_change(store, build_create_change()), []

    async def attempt_write(number):
        change = build_start_change(record, f"t{number}", messages=build_messages(f"m{number}"))
        if await store.write(change):
            winners.append(change)

    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(attempt_write, number)
    (winner,) = winners
    assert await store.get_session("s") == winner.session
    assert await store.list_messages("s", 0, 9) == winner.messages
    assert sum([await store.get_turn("s", f"t{n}") is not None for n in range(20)]) == 1


async def test_a_write_that_has_not_seen_the_last_frame_changes_nothing(store):
    record = await start_session(store)
    await store.append(record, build_chunk(1, "a"))
    assert not await store.write(
        build_end_change(record, build_chunk(1, "z"), messages=build_messages("m"))
    )
    assert not await store.write(build_change(record, text_after=9))
    assert not await store.write(build_end_change(record, build_chunk(3, "gap")))
    assert await store.get_session("s") == attrs.evolve(record, last_id=1)
    assert await store.read_chunks("s", 0, 9) == [build_chunk(1, "a")]
    assert await store.list_messages("s", 0, 9) == []


async def test_every_write_is_safe_to_repeat(store):
    first = build_create_change(messages=build_messages("a"))
    second = build_start_change(first.session, messages=build_messages("b"))
    third = build_change(second.session, build_messages("c"), build_chunk(1, "x"))
    for item in (first, first, second, second, third, third):
        await write_change(store, item)
    for item in (
        build_chunk(2, "y"),
        build_chunk(2, "y"),
        build_chunk(3, "z"),
        build_chunk(2, "y"),
    ):
        assert await store.append(third.session, item)
    await write_change(store, third)
    assert (await store.get_session("s")).last_id == 3
    assert await read_event_ids(store) == [1, 2, 3]
    assert await store.list_messages("s", 0, 9) == build_messages("a", "b", "c")
    assert len(await store.list_sessions(None, 9, None)) == 1


async def test_a_cancelled_write_is_safe_to_repeat(store):
    first = build_create_change(messages=build_messages("a"))
    with trio.CancelScope() as scope:
        scope.cancel()
        await store.write(first)
    await write_change(store, first)
    assert await store.list_messages("s", 0, 9) == build_messages("a")


async def test_a_writer_whose_turn_was_ended_cannot_append(store):
    record = await start_session(store)
    await write_change(store, build_end_change(record, build_chunk(1, "lost")))
    assert not await store.append(record, build_chunk(1, "late"))
    assert not await store.append(record, build_chunk(2, "late"))
    assert await store.read_chunks("s", 0, 9) == [build_chunk(1, "lost")]


async def test_appended_frames_count_in_the_last_id(store):
    record = await start_session(store)
    await store.append(record, build_chunk(1, "a", "b", "c"))
    current = attrs.evolve(record, last_id=3)
    assert await store.get_session("s") == current
    assert await store.list_sessions(None, 9, None) == [current]


async def test_many_sessions_at_once_keep_their_own_frames(store):
    async def stream(id):
        record = await start_session(store, id)
        for number in range(1, 4):
            assert await store.append(record, build_chunk(number, id))
        assert Chunk.join(await store.read_chunks(id, 0, 3)) == build_chunk(1, id, id, id)

    async with trio.open_nursery() as nursery:
        for id in [*UNUSUAL_IDS, *map(str, range(1, 700))]:
            nursery.start_soon(stream, id)


async def test_read_returns_the_frames_between_two_ids(store):
    await write_turn(
        store, await write_turn(store, await write_change(store, build_create_change()), "t"), "u"
    )
    assert await read_event_ids(store) == [1, 2, 3, 4, 5, 6]
    assert await read_event_ids(store, 1, 5) == [2, 3, 4, 5]
    assert await read_event_ids(store, 2, 3) == [3]
    for after, until in [(0, 0), (3, 3), (5, 5), (6, 9)]:
        assert await read_event_ids(store, after, until) == []


@pytest.mark.parametrize("size", [1000, READ_BYTES // 3, READ_BYTES * 5])
async def test_read_is_bounded_and_always_makes_progress(store, size):
    record = await start_session(store)
    written = [build_chunk(n + 1, "x" * size) for n in range(3 * READ_BYTES // size + 2)]
    for item in written:
        await store.append(record, item)
    found = []
    while page := await store.read_chunks("s", found[-1].last_id if found else 0, len(written)):
        assert sum(len(item.data) for item in page[:-1]) < READ_BYTES
        found += page
    assert Chunk.join(found) == Chunk.join(written)


async def test_turns_are_found_by_id_and_by_frame(store):
    record = await write_change(store, build_create_change())
    turns = []
    for id in UNUSUAL_IDS:
        turns.append((record := await write_turn(store, record, id)).turn)
    turns.append((await write_change(store, build_start_change(record, "running"))).turn)
    assert [await store.get_turn("s", turn.id) for turn in turns] == turns
    found = [await store.find_turn_by_event_id("s", event_id) for event_id in (0, 1, 3, 4, 10**18)]
    assert found == [None, turns[0], turns[0], turns[1], turns[-1]]
    await write_change(store, build_create_change("other"))
    assert (
        await store.get_turn("other", "running")
        is await store.find_turn_by_event_id("other", 9)
        is None
    )


async def test_a_long_history_is_one_write(store):
    history = build_messages(*map(str, range(10_000)))
    await write_change(store, build_create_change(messages=history))
    assert await store.list_messages("s", 9_500, 10_000) == history[9_500:]


async def test_sessions_are_paged_by_owner_newest_first(store):
    times = [9.0, 10.0, 10.0, 10.0, math.nextafter(10.0, 11), 1e9, 2.5, 100.0, 10.0, 10.0, 10.0]
    keys = list(zip(times, UNUSUAL_IDS, strict=True))
    for at, id in keys:
        await write_change(store, build_create_change(id, "ann", at))
    await write_change(store, build_create_change("other", "ann:"))
    await write_change(store, build_create_change("unowned"))
    found = []
    while page := await store.list_sessions("ann", 2, found[-1] if found else None):
        assert len(page) <= 2
        found += [(item.created_at, item.id) for item in page]
    assert found == sorted(keys, reverse=True)
    assert [item.id for item in await store.list_sessions(None, 9, None)] == ["unowned"]
    assert await store.list_sessions("ann", 9, (-1.0, "x")) == []


async def test_one_write_can_add_an_ended_turn(store):
    record = await write_change(store, build_create_change())
    ended = attrs.evolve(
        build_end_change(build_start_change(record).session, build_chunk(1, "a")),
        expected_version=record.version,
        expected_control_version=record.control.version,
    )
    assert (
        await store.get_session("s")
        == record
        != await write_change(store, ended)
        == await store.get_session("s")
    )
    assert await store.get_turn("s", "t") == ended.session.turn
    assert await read_event_ids(store) == [1]
    await write_turn(store, ended.session, "u")


async def test_one_write_can_create_a_session_with_its_first_running_turn(store):
    start = build_start_change(
        build_create_change(owner="ann").session, node="gone", messages=build_messages("a")
    )
    change = attrs.evolve(
        start, expected_version=None, expected_control_version=None, entries={"k": b"v"}
    )
    for _ in range(2):
        record = await write_change(store, attrs.evolve(change, checks_quota=True))
    assert await store.list_sessions("ann", 9) == [record]
    assert (
        await store.get_turn("s", "t") == await store.find_turn_by_event_id("s", 1) == record.turn
    )
    assert await store.list_orphaned_sessions() == ["s"]
    assert await store.list_entries("s") == [("k", b"v")]
    assert await store.append(record, build_chunk(1, "a"))
    assert await read_event_ids(store) == [1]
    await write_change(store, build_end_change(record, build_chunk(2, "b")))
    assert await read_event_ids(store) == [1, 2]
    assert await store.list_messages("s", 0, 9) == build_messages("a")


async def test_history_pages_are_bounded_in_bytes(store):
    history = [Message("user", str(n).ljust(READ_BYTES // 3 * (1 + n % 5))) for n in range(12)]
    await write_change(store, build_create_change(messages=history))
    found = []
    while page := await store.list_messages("s", len(found), len(history)):
        assert sum(len(item.content) for item in page[:-1]) < READ_BYTES
        found += page
    assert found == history


async def test_quotas_refuse_only_checked_writes_and_count_freed_bytes(spec):
    def enable_quota_check(change):
        return attrs.evolve(change, checks_quota=True)

    large = [Message("user", "x" * 40_000)]
    store = choose_store(spec)
    async with store.open(build_config(max_session_bytes=100_000, max_user_bytes=150_000)):
        record = await write_change(
            store, enable_quota_check(build_create_change("s", "ann", messages=large * 2))
        )
        with pytest.raises(TooLarge, match="max_session_bytes"):
            await store.write(enable_quota_check(build_start_change(record, messages=large)))
        assert await store.get_session("s") == record
        with pytest.raises(TooLarge, match="max_user_bytes"):
            await store.write(
                enable_quota_check(build_create_change("t", "ann", messages=large * 2))
            )
        assert await store.get_session("t") is None
        for id, owner in [("u", "bob"), ("v", None), ("w", None)]:
            await write_change(
                store, enable_quota_check(build_create_change(id, owner, messages=large * 2))
            )
        await write_change(store, build_change(record, large * 3))
        await store.delete_session("s")
        await write_change(
            store, enable_quota_check(build_create_change("t", "ann", messages=large * 2))
        )


async def test_delete_leaves_nothing_for_a_new_session_of_that_id(store):
    old = await write_turn(
        store,
        await write_change(store, build_create_change(messages=build_messages("a"))),
        "t",
        5.0,
    )
    old = await write_change(store, build_start_change(old, "u", node="gone"))
    other_session = await write_turn(
        store, await write_change(store, build_create_change("s2")), "t"
    )
    await store.delete_session("s")
    assert await store.list_sessions(None, 9, None) == [other_session]
    assert await store.list_orphaned_sessions() == []
    assert not await store.append(old, build_chunk(4, "late"))

    record = await write_change(store, build_create_change())
    assert await store.get_turn("s", "t") is await store.find_turn_by_event_id("s", 9) is None
    assert await store.read_chunks("s", 0, 9) == await store.list_messages("s", 0, 9) == []
    await write_turn(store, record, "t", 100.0)
    await store.delete_expired_frames(50.0, set())
    assert await read_event_ids(store) == await read_event_ids(store, id="s2") == [1, 2, 3]


async def test_sweep_removes_only_expired_frames(store):
    record = await write_change(store, build_create_change(messages=build_messages("a")))
    first = record = await write_turn(store, record, "t", 1799172000.1234567)
    record = await write_turn(store, record, "u", 1799172010.0)
    assert await store.delete_expired_frames(1799172000.0, set()) == 1799172000.1234567
    assert len(await read_event_ids(store)) == 6
    assert await store.delete_expired_frames(1799172000.1234567, set()) == 1799172010.0
    assert await read_event_ids(store) == [4, 5, 6]
    assert await store.delete_expired_frames(1799172010.0, set()) is None
    assert await read_event_ids(store) == []
    assert await store.get_session("s") == record
    assert await store.get_turn("s", "t") == await store.find_turn_by_event_id("s", 2) == first.turn
    assert await store.list_messages("s", 0, 9) == build_messages("a")
    await write_turn(store, record, "v")
    assert await read_event_ids(store) == [7, 8, 9]


async def test_sweep_skips_kept_and_running_turns(store):
    record = await write_change(store, build_create_change())
    for id in "tuv":
        record = await write_turn(store, record, id, 10.0)
    await store.append(
        await write_change(store, build_start_change(record, "running")), build_chunk(10, "a")
    )
    assert await store.delete_expired_frames(20.0, {("s", "u"), ("other", "t")}) is None
    assert await read_event_ids(store) == [4, 5, 6, 10]
    await store.delete_expired_frames(20.0, set())
    assert await read_event_ids(store) == [10]


async def test_sweep_works_in_steps_and_skips_kept_turns(store):
    ids = [str(number) for number in range(2 * SWEEP_COUNT + 10)]
    for id in ids:
        await write_turn(store, await write_change(store, build_create_change(id)), "t", float(id))
    keep = {(id, "t") for id in ids[: SWEEP_COUNT + 5]}
    assert await store.delete_expired_frames(1000.0, keep) <= 1000.0
    assert await store.delete_expired_frames(1000.0, keep) is None
    assert {(id, "t") for id in ids if await read_event_ids(store, id=id)} == keep


async def test_the_message_log_is_sliced_and_its_last_message_can_be_replaced(store):
    record = await write_change(store, build_create_change(messages=build_messages(*"abcd")))
    assert await store.list_messages("s", 1, 3) == build_messages("b", "c")
    assert await store.list_messages("s", 3, 9) == build_messages("d")
    assert await store.list_messages("s", 0, 0) == await store.list_messages("s", 4, 9) == []
    await write_change(store, build_change(record, build_messages("x", "y"), message_count=5))
    assert await store.list_messages("s", 0, 9) == build_messages(*"abcxy")


async def test_the_control_changes_without_disturbing_a_running_turn(store):
    record = await start_session(store)
    await store.append(record, build_chunk(1, "a"))
    change = build_control_change(record, title="\0é", metadata={"a": []}, stopped_turn_ids=("u",))
    for _ in range(2):
        await write_change(store, change)
    assert await store.append(record, build_chunk(2, "b"))
    ended = await write_change(store, build_end_change(record, build_chunk(3, "c")))
    assert await store.get_session("s") == attrs.evolve(ended, control=change.session.control)
    assert await read_event_ids(store) == [1, 2, 3]


async def test_a_write_that_has_not_seen_the_latest_control_changes_nothing(store):
    record = await write_change(store, build_create_change())
    latest = await write_change(store, build_control_change(record, title="first"))
    assert not await store.write(build_control_change(record, title="second"))
    assert not await store.write(build_start_change(record, messages=build_messages("m")))
    assert await store.get_session("s") == latest
    await store.delete_session("s")
    assert not await store.write(build_control_change(latest, title="deleted"))
    assert await store.get_session("s") is None


async def test_entries_are_written_replaced_and_deleted_with_their_change(store):
    entries = {f"k/{id}": id.encode() + b"\0\xff" for id in UNUSUAL_IDS} | {"empty": b""}
    record = await write_change(store, attrs.evolve(build_create_change(), entries=entries))
    assert await store.list_entries("s") == sorted(entries.items())
    updates = {"empty": b"new", "k/0": None, "never": None}
    await write_change(store, attrs.evolve(build_control_change(record), entries=updates))
    assert not await store.write(attrs.evolve(build_control_change(record), entries={"x": b"1"}))
    found = [await store.get_entry("s", key) for key in ("empty", "k/0", "k/00", "x")]
    assert found == [b"new", None, b"00\0\xff", None]
    await store.delete_session("s")
    await write_change(store, build_create_change())
    assert await store.list_entries("s") == []


async def test_entries_are_listed_in_bounded_pages_and_count_in_the_quota(spec):
    store, entries = choose_store(spec), {str(n): bytes(READ_BYTES // 2) for n in range(6)}
    async with store.open(build_config(max_session_bytes=READ_BYTES)):
        record = await write_change(store, attrs.evolve(build_create_change(), entries=entries))
        assert [key for key, _ in await store.list_entries("s", "1")] == ["2", "3"]
        change = attrs.evolve(build_control_change(record), checks_quota=True)
        with pytest.raises(TooLarge, match="max_session_bytes"):
            await store.write(attrs.evolve(change, entries={"more": b"1"}))
        await write_change(store, attrs.evolve(change, entries=dict.fromkeys(entries)))


async def test_sessions_are_listed_and_scanned_by_last_update(store):
    for id, owner, at in [
        ("a", "ann", 1.0),
        ("b", "ann", 2.0),
        ("c", None, 3.0),
        ("d", "ann", 2.0),
    ]:
        await write_change(store, build_create_change(id, owner, at))
    await write_change(store, build_change(await store.get_session("a"), updated_at=4.0))
    pages = [
        await store.list_sessions("ann", 2, None, "updated"),
        await store.list_sessions("ann", 2, (2.0, "d"), "updated"),
        await store.scan_sessions(3),
        await store.scan_sessions(3, (2.0, "d")),
    ]
    assert ["".join(item.id for item in page) for page in pages] == ["ad", "b", "bdc", "ca"]
    await store.delete_session("a")
    assert [item.id for item in await store.scan_sessions(9)] == ["b", "d", "c"]


async def test_orphans_have_a_running_or_queued_turn_of_a_node_that_is_gone(store):
    await start_session(store, "lost", node="gone")
    await start_session(store, "suspended", node=None)
    await start_session(store, "own")
    ended = await start_session(store, "ended", node="gone")
    await write_change(store, build_end_change(ended, build_chunk(1, "a")))
    for id, queue_nodes in [("queued", ["gone"]), ("unowned", [""]), ("dequeued", ["gone", None])]:
        record = await write_change(store, build_create_change(id))
        for node in queue_nodes:
            queue = () if node is None else (QueuedTurn("t", "digest", node),)
            record = await write_change(store, build_control_change(record, queue=queue))
    expected = {"lost", "suspended", "queued", "unowned"}
    own = {"own"} if store.coordinator.is_shared else set()
    assert set(await store.list_orphaned_sessions()) == expected | own


async def write_file(store, id, owner="ann", expires_at=10.0, parts=(b"\0\xff", b"b")):
    record = FileRecord(id, owner, "é.bin", "application/octet-stream", expires_at)
    for part in parts:
        record = attrs.evolve(
            record, size=record.size + len(part), part_count=record.part_count + 1
        )
        await store.write_file(record, part)
    await store.write_file(record := attrs.evolve(record, is_complete=True))
    return record


async def test_a_file_is_written_and_read_in_parts(store):
    records = [await write_file(store, id) for id in "cab"]
    await write_file(store, "other", None)
    assert await store.get_file("c") == records[0]
    assert [await store.read_file_part("c", index) for index in range(3)] == [b"\0\xff", b"b", None]
    assert await store.list_files("ann", 1, "a") == [records[2]]
    await store.delete_file("c")
    assert await store.get_file("c") is await store.read_file_part("c", 0) is None
    assert await store.list_files("ann", 9) == records[1:]


async def test_a_file_lasts_until_it_expires_or_its_last_session_is_deleted(store):
    for id, expires_at in [("unused", 10.0), ("later", 30.0), ("shared", 10.0)]:
        await write_file(store, id, expires_at=expires_at)
    for id in "st":
        await write_change(
            store, attrs.evolve(build_create_change(id), file_ids=["shared", "none"])
        )
    assert await store.delete_expired_files(20.0) == 30.0
    await store.delete_session("s")
    assert [item.id for item in await store.list_files("ann", 9)] == ["later", "shared"]
    await store.delete_session("t")
    assert await store.delete_expired_files(30.0) is None
    assert await store.list_files("ann", 9) == []


async def test_files_count_in_their_owners_quota(spec):
    store = choose_store(spec)
    async with store.open(build_config(max_user_bytes=100_000)):
        await write_file(store, "a", parts=[bytes(60_000)])
        with pytest.raises(TooLarge, match="max_user_bytes"):
            await write_file(store, "b", parts=[bytes(60_000)])
        await write_file(store, "c", "bob", parts=[bytes(60_000)])
        await store.delete_file("a")
        await write_file(store, "b", parts=[bytes(60_000)])
