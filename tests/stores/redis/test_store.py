"""The Redis store's server validation, leases, notifications and handling of outages."""

import gc
import logging
import traceback
import tracemalloc
from contextlib import asynccontextmanager
from urllib.parse import quote

import attrs
import pytest
import trio
import trustme

from support.fault_proxy import FaultInjectionProxy
from support.observation import get_all_tasks, wait_until
from support.records import (
    build_chunk,
    build_config,
    build_create_change,
    build_end_change,
    start_session,
    write_change,
    write_turn,
)
from support.redis_server import RedisServer, find_free_port, find_waitaof_server, pause_process
from trioflux.core.errors import ConfigError, StoreError
from trioflux.core.messages import Message
from trioflux.core.records import SessionControl
from trioflux.stores.coordinator import Notification
from trioflux.stores.redis import RedisStore

PASSWORD = "hunter2/#?@ é"


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@asynccontextmanager
async def open_store(url, node="here", allow_forgetful=False, **limits):
    """Open a store whose `notifications` lists those that it has received."""
    store = RedisStore(url, allow_forgetful=allow_forgetful)
    store.notifications = []
    async with store.open(build_config(node, store.notifications.append, **limits)):
        yield store


async def get_open_error(url, **options):
    with pytest.raises(ConfigError) as caught:
        async with open_store(url, **options):
            pass
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


async def wait_until_writable(store):
    with trio.fail_after(30):
        while True:
            try:
                return await store.check_writable()
            except StoreError:
                await trio.sleep(0.01)


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("--appendonly no", "set `appendonly yes`, or"),
        ("--maxmemory-policy allkeys-lru", "set `maxmemory-policy noeviction`"),
        ("--appendonly no --maxmemory-policy volatile-ttl", "yes` and `maxmemory-policy"),
    ],
)
async def test_a_non_durable_redis_is_refused_unless_accepted(setting, advice):
    with RedisServer(*setting.split(), "--rename-command", "CONFIG", "") as redis:
        message = await get_open_error(redis.url)
        assert advice in message and "--allow-forgetful-redis" in message
        assert redis.client.keys() == []
        async with open_store(redis.url, allow_forgetful=True) as store:
            await start_session(store)


async def test_a_redis_that_restarts_non_durable_is_not_used(redis, caplog):
    async with open_store(redis.url) as store:
        redis.stop()
        redis.args = ["--appendonly", "no"]
        redis.start()
        await wait_until(lambda: "appendonly yes" in caplog.text)
        with pytest.raises(StoreError):
            await store.check_writable()


async def test_a_replica_and_a_cluster_are_refused(redis):
    cluster = ["--cluster-enabled", "yes", "--cluster-port", find_free_port()]
    for args in (["--replicaof", "127.0.0.1", redis.port], cluster):
        with RedisServer(*args) as other:
            assert "primary" in await get_open_error(other.url)


async def test_a_newer_format_is_refused_untouched(redis):
    redis.client.set("trioflux:format", 3)
    assert "upgrade trioflux" in await get_open_error(redis.url)
    assert redis.client.keys() == [b"trioflux:format"]


@pytest.mark.parametrize(
    "url",
    [
        "redis://",
        "redis://:hunter2/x@127.0.0.1",
        "redis://user:hunter2#x@127.0.0.1",
        "redis://user:1?hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@127.0.0.1/zero",
        "redis://:hunter2@[::1",
        "redis://127.0.0.1?password=hunter2",
    ],
)
async def test_a_malformed_url_is_explained_and_not_quoted(url):
    assert "percent-encoded" in await get_open_error(url)


async def test_a_password_works_and_is_never_shown(caplog):
    caplog.set_level(logging.DEBUG)
    with RedisServer(password=PASSWORD) as redis:
        address = f"127.0.0.1:{redis.port}"
        assert address in await get_open_error(redis.url)
        assert "invalid username-password" in await get_open_error(f"redis://:hunter2@{address}")
        url = f"REDIS://default:{quote(PASSWORD, safe='')}@{address}/3/"
        async with open_store(url, lease_seconds=0.5) as store:
            await start_session(store)
            redis.kill()
            with pytest.raises(StoreError) as caught:
                await store.get_session("s")
        assert address in await get_open_error(url)
    assert address in caplog.text
    assert "hunter2" not in caplog.text + repr(vars(store)) + str(caught.value)


async def test_a_server_that_echoes_the_password_is_not_quoted():
    with RedisServer("--rename-command", "HELLO", "", protocol=2) as redis:
        assert "HELLO" in await get_open_error(f"redis://:hunter2@127.0.0.1:{redis.port}")


async def test_tls_checks_the_certificate_and_its_name(tmp_path):
    authority, port = trustme.CA(), find_free_port()
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(file := tmp_path / "redis.pem")
    tls = ["--tls-port", port, "--tls-cert-file", file, "--tls-key-file", file]
    with RedisServer(*tls, "--tls-auth-clients", "no"):
        async with open_store(f"rediss://127.0.0.1:{port}?ssl_ca_certs={trusted}") as store:
            await start_session(store)
        assert "verify failed" in await get_open_error(f"rediss://127.0.0.1:{port}")
        assert "mismatch" in await get_open_error(
            f"rediss://localhost:{port}?ssl_ca_certs={trusted}"
        )


@pytest.mark.parametrize("scheme", ["redis", "rediss"])
async def test_a_server_that_closes_the_connection_is_refused_clearly(redis, scheme):
    with FaultInjectionProxy(redis.url) as proxy:
        proxy.refusing = True
        message = await get_open_error(proxy.url.replace("http", scheme))
    assert message.startswith("cannot use Redis at 127.0.0.1") and "nursery" not in message


async def test_a_store_that_is_cancelled_fails_its_calls_and_leaves_no_task(redis):
    async def call_until_closed(store):
        with pytest.raises(StoreError):
            while True:
                await store.get_session("s")

    tasks = get_all_tasks()
    for attempt in range(40):
        async with trio.open_nursery() as callers:
            with trio.move_on_after(attempt / 4000):
                async with open_store(redis.url, lease_seconds=float("inf")) as store:
                    callers.start_soon(call_until_closed, store)
                    await trio.sleep_forever()
    assert get_all_tasks() == tasks


async def test_a_user_confined_to_our_keys_and_channels_is_enough(redis):
    rules = "on >secret ~trioflux:* &trioflux:* +@all -@dangerous +info +config|get"
    redis.client.execute_command("ACL SETUSER", "app", *rules.split())
    async with open_store(f"redis://app:secret@127.0.0.1:{redis.port}") as store:
        await write_turn(store, await write_change(store, build_create_change()), "t")
        await store.delete_expired_frames(1000.0, set())
        await store.delete_session("s")


async def test_notifications_reach_their_node_or_all_others_in_the_same_database(redis):
    async with (
        open_store(redis.url, "a") as a,
        open_store(redis.url, "b") as b,
        open_store(redis.url, "c") as c,
        open_store(f"{redis.url}/1", "b") as other_database,
    ):
        direct, broadcast = (
            Notification("frames", "s", chunk=(1, 1, "第".encode())),
            Notification("changed", "s"),
        )
        redis.client.publish("trioflux:0:", '["z", {"kind": "of a newer release"}]')
        a.coordinator.notify("b", direct)
        a.coordinator.notify(None, broadcast)
        await wait_until(lambda: len(b.notifications) == 2 and c.notifications)
        assert (
            a.notifications,
            b.notifications,
            c.notifications,
            other_database.notifications,
        ) == ([], [direct, broadcast], [broadcast], [])


async def test_waiting_calls_share_round_trips_on_two_connections(redis):
    async with open_store(redis.url) as store:
        records = [await start_session(store, str(number)) for number in range(200)]
        before = redis.count_script_calls()
        async with trio.open_nursery() as nursery:
            for record in records:
                nursery.start_soon(store.append, record, build_chunk(1, "a"))
        assert redis.count_script_calls() - before <= 4
        assert redis.count_connections() == 2
        assert redis.client.xlen("trioflux:log:199") == 1


async def test_cancelled_calls_keep_connections_and_results_consistent(redis):
    async with open_store(redis.url) as store:
        records = [await start_session(store, str(number)) for number in range(20)]

        async def read_with_timeouts(record):
            for attempt in range(50):
                with trio.move_on_after(attempt / 20_000):
                    assert await store.get_session(record.id) == record
            assert await store.get_session(record.id) == record

        async with trio.open_nursery() as nursery:
            for record in records:
                nursery.start_soon(read_with_timeouts, record)
        assert redis.count_connections() == 2


async def test_a_lease_is_renewed_and_a_clean_close_drops_it(redis):
    tasks = get_all_tasks()
    async with open_store(redis.url, "a", lease_seconds=300) as a:
        async with open_store(redis.url, "b", lease_seconds=1) as b:
            await start_session(b, node="b")
            await trio.sleep(1.5)
            assert (
                await a.coordinator.is_alive("b")
                and await a.list_orphaned_sessions() == b.notifications == []
            )
        assert not await a.coordinator.is_alive("b") and await a.list_orphaned_sessions() == ["s"]
        with pytest.raises(ConfigError, match="open already"):
            a.open(build_config("twin"))
    with pytest.raises(StoreError):
        await a.get_session("s")
    assert get_all_tasks() == tasks


async def test_a_known_lease_needs_no_round_trip(redis):
    async with (
        open_store(redis.url, "a", lease_seconds=300),
        open_store(redis.url, "b", lease_seconds=300) as b,
    ):
        before = redis.count_script_calls()
        assert await b.coordinator.is_alive("a") and redis.count_script_calls() == before


async def test_a_node_that_is_disconnected_gets_lease_lost(redis):
    with FaultInjectionProxy(redis.url) as proxy:
        url = proxy.url.replace("http", "redis")
        async with (
            open_store(redis.url, "a", lease_seconds=1) as a,
            open_store(url, "b", lease_seconds=1) as b,
        ):
            proxy.refusing = True
            proxy.close_all_connections()
            with trio.fail_after(30):
                while await a.coordinator.is_alive("b"):
                    await trio.sleep(0.05)
            proxy.refusing = False
            await wait_until_writable(b)
            assert b.notifications == [Notification("lease_lost")] and a.notifications == []
            assert await a.coordinator.is_alive("b")


@pytest.mark.parametrize("outage", ["restart", "freeze"])
async def test_an_outage_extends_every_lease(redis, outage):
    with FaultInjectionProxy(redis.url) as proxy:
        url = proxy.url.replace("http", "redis")
        async with (
            open_store(redis.url, "a", lease_seconds=2) as a,
            open_store(url, "b", lease_seconds=2) as late,
        ):
            proxy.refusing = True
            proxy.close_all_connections()
            if outage == "restart":
                redis.stop()
                await trio.sleep(2.2)
                redis.start()
            else:
                with pause_process(redis.process):
                    await trio.sleep(2.2)
            await wait_until_writable(a)
            assert await a.coordinator.is_alive("b")
            proxy.refusing = False
            await wait_until_writable(late)
            assert a.notifications == late.notifications == []
            a.coordinator.notify("b", Notification("changed"))
            await wait_until(lambda: late.notifications)


async def test_a_write_whose_reply_is_lost_is_applied_once(redis):
    with FaultInjectionProxy(redis.url) as proxy:
        async with open_store(proxy.url.replace("http", "redis")) as store:
            record = await start_session(store)
            proxy.disconnect_before(b"*1\r\n:1\r\n")
            assert await store.append(record, build_chunk(1, "a"))
            proxy.disconnect_before(b"APPLIED")
            await write_change(
                store,
                build_end_change(record, build_chunk(2, "b"), messages=[Message("user", "m")]),
            )
            assert proxy.cuts == 2
            assert await store.read_chunks("s", 0, 9) == [build_chunk(1, "a"), build_chunk(2, "b")]
            assert len(await store.list_messages("s", 0, 9)) == 1


@pytest.mark.parametrize("command", ["SCRIPT FLUSH", "CLIENT KILL TYPE pubsub"])
async def test_lost_scripts_and_subscriptions_are_restored(redis, command, caplog):
    async with open_store(redis.url) as store:
        redis.client.execute_command(*command.split())
        await start_session(store)
        await wait_until(lambda: "is back" in caplog.text)
        assert redis.client.pubsub_numsub("trioflux:0:here")[0][1] == 1


async def test_a_write_waits_for_a_restart_while_health_fails(redis):
    async with open_store(redis.url, lease_seconds=300) as store:
        record = await start_session(store)
        redis.kill()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.append, record, build_chunk(1, "a"))
            with trio.fail_after(10), pytest.raises(StoreError):
                await store.check_writable()
            redis.start()
        assert (await store.get_session("s")).last_id == 1


async def test_calls_to_a_frozen_redis_fail_after_about_a_lease(redis):
    async with open_store(redis.url, lease_seconds=0.5) as store:
        record = await start_session(store)
        with pause_process(redis.process), trio.fail_after(10):
            started_at = trio.current_time()
            with pytest.raises(StoreError):
                await store.append(record, build_chunk(1, "a"))
            assert trio.current_time() - started_at >= 0.45
            assert "does not answer" in await get_open_error(redis.url, lease_seconds=0.5)
        await wait_until_writable(store)
        assert await store.append(record, build_chunk(1, "a"))


async def test_a_full_redis_refuses_writes_and_can_be_read_and_emptied(redis):
    async with open_store(redis.url, lease_seconds=1.5) as store:
        record = await start_session(store)
        for number in range(1, 81):
            await store.append(record, build_chunk(number, "x" * 100_000))
        redis.client.config_set("maxmemory", "6mb")
        for refused in (
            store.append(record, build_chunk(81, "a")),
            store.write(build_create_change("new")),
        ):
            with pytest.raises(StoreError, match="maxmemory"):
                await refused
        with pytest.raises(StoreError):
            await store.check_writable()
        await trio.sleep(1.7)  # past a lease, which must have been renewed
        assert (await store.get_session("s")).last_id == 80 and await store.get_session(
            "new"
        ) is None
        await store.delete_session("s")
        await wait_until_writable(store)
        assert store.notifications == []


async def test_frames_are_not_appended_across_a_gap(redis):
    async with open_store(redis.url) as store:
        assert not await store.append(await start_session(store), build_chunk(2, "b"))


async def test_a_damaged_session_fails_alone(redis):
    async with open_store(redis.url) as store:
        intact = await start_session(store, "intact")
        await start_session(store, "garbled")
        redis.client.hset("trioflux:session:garbled", "record", "{")
        redis.client.set("trioflux:session:mistyped", "x")
        for id in ("garbled", "mistyped"):
            with pytest.raises(StoreError):
                await store.get_session(id)
        assert await store.get_session("intact") == intact
        assert await store.list_sessions(None, 1, None) == [intact]


@pytest.mark.parametrize(
    "bad_id", ["\ud800", b"bytes", 2**70, object()], ids=lambda value: type(value).__name__
)
async def test_an_unencodable_call_fails_alone(redis, bad_id, caplog):
    async def expect_failure(function, *arguments):
        with pytest.raises(StoreError):
            await function(*arguments)

    async with open_store(redis.url) as store:
        record = await start_session(store)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(expect_failure, store.get_session, bad_id)
            nursery.start_soon(store.append, record, build_chunk(1, "a"))
            nursery.start_soon(expect_failure, store.write, build_create_change(bad_id))
            store.coordinator.notify(None, Notification("changed", bad_id))
        assert (await store.get_session("s")).last_id == 1
    assert "lost" not in caplog.text


async def test_a_batch_is_bounded_by_its_reply_size(redis):
    messages = [Message("user", str(index) * 2_000_000) for index in range(3)]

    async def read_page(index):
        assert await store.list_messages("s", index, 3) == [messages[index]]

    async with open_store(redis.url, lease_seconds=300) as store:
        await write_change(store, build_create_change(messages=messages))
        call_count = redis.count_script_calls()
        async with trio.open_nursery() as nursery:
            for index in (0, 1, 2, 0, 1, 2):
                nursery.start_soon(read_page, index)
        assert redis.count_script_calls() - call_count == 6


async def test_large_session_records_are_listed_in_several_calls(redis):
    async with open_store(redis.url, lease_seconds=300) as store:
        for index in range(5):
            change = build_create_change(str(index), at=float(index))
            record = attrs.evolve(change.session, control=SessionControl("v", title="x" * 200_000))
            await write_change(store, attrs.evolve(change, session=record))
        call_count = redis.count_script_calls()
        assert [record.id for record in await store.list_sessions(None, 4, None)] == list("4321")
        assert redis.count_script_calls() - call_count == 2


async def test_a_lost_connection_releases_its_request_after_gc_freeze(redis):
    async with open_store(redis.url) as store:
        gc.freeze()  # as `trioflux serve` does
        tracemalloc.start()
        try:
            async with trio.open_nursery() as nursery:
                with pause_process(redis.process):
                    nursery.start_soon(
                        store.write, build_create_change(messages=[Message("user", "x" * 2**23)])
                    )
                    await trio.sleep(0.3)
                    redis.kill()
                redis.start()
            await store.check_writable()
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 2**22
        finally:
            tracemalloc.stop()
            gc.unfreeze()


@pytest.mark.parametrize(
    "setting",
    [
        "--appendfsync no",
        "--appendfsync everysec --rename-command WAITAOF disabled",
        "--no-appendfsync-on-rewrite yes --rename-command WAITAOF disabled",
        "--appendfsync no --rename-command CONFIG disabled",
    ],
)
async def test_a_redis_that_cannot_confirm_a_sync_is_refused_unless_accepted(setting):
    with RedisServer(*setting.split(), executable=find_waitaof_server()) as redis:
        message = await get_open_error(redis.url)
        assert "`appendfsync always`" in message and "--allow-forgetful-redis" in message
        async with open_store(redis.url, allow_forgetful=True) as store:
            await write_change(store, attrs.evolve(build_create_change(), durable=True))


@pytest.mark.parametrize("setting", ["", "--rename-command CONFIG disabled"])
async def test_everysec_is_accepted_with_waitaof(setting):
    options = ["--appendfsync", "everysec", *setting.split()]
    with RedisServer(*options, executable=find_waitaof_server()) as redis:
        async with open_store(redis.url) as store:
            await write_change(store, attrs.evolve(build_create_change(), durable=True))
            assert redis.count_connections() == 3


@pytest.mark.parametrize("interruption", ["none", "disconnect"])
async def test_a_durable_write_waits_for_the_sync_and_blocks_nothing_else(interruption):
    outcomes = []

    async def write_durably():
        outcomes.append(
            await store.write(attrs.evolve(build_create_change("durable"), durable=True))
        )

    def is_waiting():
        return redis.client.info("clients")["blocked_clients"] == 1

    with RedisServer("--appendfsync", "everysec", executable=find_waitaof_server()) as redis:
        async with open_store(redis.url, lease_seconds=1) as store, trio.open_nursery() as nursery:
            redis.client.config_set("appendfsync", "no")
            await trio.sleep(0.1)
            nursery.start_soon(write_durably)
            await wait_until(is_waiting)
            assert await store.append(await start_session(store), build_chunk(1, "a"))
            await trio.sleep(1.2)  # past a lease
            assert outcomes == store.notifications == []
            redis.client.config_set("appendfsync", "everysec")
            if interruption == "disconnect":
                redis.client.client_kill_filter(_type="normal", skipme=True)
        assert outcomes == [True]
