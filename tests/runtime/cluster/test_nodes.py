"""Any node can do anything with any session."""

import random
from contextlib import AsyncExitStack, suppress

import pytest
import trio

from support.agents import ControllableAgent, approval_agent, counting_agent
from support.nodes import NotificationFault, open_cluster
from support.observation import (
    collect_frames,
    get_all_tasks,
    get_event_ids,
    get_payloads,
    get_terminal_reason,
    wait_until,
    wait_until_stable,
)
from support.records import build_start_change
from trioflux.core.errors import Conflict, NotFound, StoreError
from trioflux.core.frames import SERVER_LOST
from trioflux.core.limits import CHANNEL_SIZE
from trioflux.runtime.scheduling.recovery import end_orphaned_turn


@pytest.fixture(params=["notifications", "no notifications"])
def notification_mode(request):
    """With notifications, the lease is too long for polling to pass the test. Without, it must."""
    if request.param == "notifications":
        return {"lease_seconds": 3000}
    return {"lossy": True, "lease_seconds": 1}


async def read_remaining(reader):
    with trio.fail_after(20):
        return [frame async for frame in reader]


async def start_turn(session, content="hang", **options):
    """Send a message, read the first frame and detach."""
    async with session.stream(content, **options) as reader:
        await anext(reader)


async def test_a_turn_is_followed_from_another_node(shared_store, notification_mode):
    async with open_cluster(shared_store, counting_agent, **notification_mode) as cluster:
        a, b = cluster.sessions
        await start_turn(a, "50 0.002")
        async with b.attach() as from_start, b.attach(after=1) as later:
            frames = await read_remaining(from_start)
            assert await read_remaining(later) == frames[1:]
        assert get_event_ids(frames) == list(range(1, 52))
        assert await collect_frames(a.attach()) == frames
        assert get_event_ids(await collect_frames(b.stream("2"))) == [52, 53, 54]
        assert await a.messages() == await b.messages()


async def test_a_turn_that_another_node_ended_does_not_make_the_session_busy(redis):
    gate = trio.Event()

    async def agent(turn):
        await turn.emit("first")
        await gate.wait()
        await turn.emit("second")

    async def open_gate():
        await wait_until(lambda: len(own_node.registry.list_executions(session.id, None)) == 2)
        gate.set()

    async with open_cluster(redis, agent, lossy=True, lease_seconds=3000) as cluster:
        session = cluster.sessions[0]
        own_node, other_node = (runtime._node for runtime in cluster.runtimes)
        await start_turn(session)
        record = await other_node.store.get_session(session.id)
        await end_orphaned_turn(other_node, record, SERVER_LOST)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(open_gate)
            frames = await collect_frames(session.stream("next"))
        assert get_payloads(frames) == ["first", "second"]
        assert get_event_ids(frames) == [3, 4, 5]


async def test_a_later_turn_does_not_open_with_a_heartbeat(redis):
    async with open_cluster(redis, counting_agent) as cluster:
        a, b = cluster.sessions
        await collect_frames(a.stream("1"))
        async with a.stream("1 0.1") as own, b.attach() as other:
            assert await other.read() and await own.read()


@pytest.mark.parametrize(("total", "size"), [(20_000, 1), (30, 100_000)])
async def test_bursts_and_large_frames_arrive_whole(shared_store, notification_mode, total, size):
    followed = trio.Event()

    async def burst(turn):
        await turn.emit("first")
        await followed.wait()
        for number in range(total):
            await turn.emit(str(number).ljust(size))

    # On a loaded machine, the burst can delay the renewal of a one-second lease past its expiry.
    options = notification_mode | {"lease_seconds": max(notification_mode["lease_seconds"], 4)}
    async with open_cluster(shared_store, burst, **options) as cluster:
        a, b = cluster.sessions
        await start_turn(a)
        async with b.attach(after=1) as reader:
            followed.set()
            assert get_payloads(await read_remaining(reader)) == [
                str(n).ljust(size) for n in range(total)
            ]


async def test_readers_that_come_and_go_on_any_node_see_each_frame_once(redis):
    rng = random.Random(1)
    async with open_cluster(redis, counting_agent, count=3, lease_seconds=3000) as cluster:
        await start_turn(cluster.sessions[0], "600 0.001")

        async def read_from_random_nodes():
            frames = []
            while not (frames and frames[-1].is_terminal):
                async with rng.choice(cluster.sessions).attach(len(frames)) as reader:
                    with trio.move_on_after(rng.random() / 100):
                        async for frame in reader:
                            frames.append(frame)
            assert get_event_ids(frames) == list(range(1, 602))

        with trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                for _ in range(5):
                    nursery.start_soon(read_from_random_nodes)


async def test_a_reader_on_another_node_applies_backpressure(redis):
    agent = ControllableAgent()
    async with open_cluster(redis, agent, lease_seconds=3000) as cluster:
        a, b = cluster.sessions
        async with AsyncExitStack() as remote:
            async with a.stream("flood"):
                reader = await remote.enter_async_context(b.attach())
                await wait_until_stable(lambda: agent.emitted)
            blocked_count = await wait_until_stable(lambda: agent.emitted)
            assert blocked_count < 4 * CHANNEL_SIZE and a.statistics().agent_blocked
            for number in range(1, 10_001):
                assert (await anext(reader)).event_id == str(number)
            assert await wait_until_stable(lambda: agent.emitted) < 10_000 + 4 * CHANNEL_SIZE
        await wait_until(lambda: agent.emitted > 20_000)  # with no reader, it is released
        await b.stop()


async def test_a_reader_on_another_node_keeps_a_turn_from_being_abandoned(redis):
    agent = ControllableAgent()
    async with open_cluster(redis, agent, detach_seconds=0.4, lease_seconds=1) as cluster:
        a, b = cluster.sessions
        await start_turn(a)
        async with b.attach():
            await trio.sleep(1.6)
            assert agent.running == 1
        await wait_until(lambda: not agent.running)
        assert get_terminal_reason(await collect_frames(b.attach())) == "abandoned"


async def test_a_reader_whose_node_stops_responding_stops_counting(redis):
    agent = ControllableAgent()
    async with open_cluster(redis, agent, detach_seconds=0.3, lease_seconds=1) as cluster:
        a, b = cluster.sessions
        await start_turn(a)
        async with b.attach() as reader:
            await trio.sleep(0.2)
            NotificationFault(cluster.runtimes[1])
            assert get_terminal_reason(await read_remaining(reader)) == "abandoned"


@pytest.mark.parametrize("turn_id", [None, "t"])
async def test_a_stop_through_another_node_waits_for_the_end(shared_store, turn_id):
    agent = ControllableAgent()
    async with open_cluster(shared_store, agent, lease_seconds=3000) as cluster:
        a, b = cluster.sessions
        async with a.stream("hang", turn_id="t") as reader:
            await anext(reader)
            assert not await b.stop("another")
            assert agent.running == 1
            with trio.fail_after(20):
                assert await b.stop(turn_id)
            assert agent.running == 0
            assert get_terminal_reason(await collect_frames(b.stream("next"))) == "complete"
            assert get_terminal_reason(await read_remaining(reader)) == "stopped"
        assert not await b.stop(turn_id)


async def test_a_stop_is_repeated_until_it_is_received(redis):
    async with open_cluster(redis, ControllableAgent(), lease_seconds=1) as cluster:
        (a, b), fault = cluster.sessions, NotificationFault(cluster.runtimes[1])
        await start_turn(a)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(b.stop)
            await trio.sleep(0.3)
            fault.release(send_delayed=False)
        assert get_terminal_reason(await collect_frames(a.attach())) == "stopped"


async def test_a_stop_does_not_wait_forever_on_a_full_redis(redis):
    async with open_cluster(redis, agent := ControllableAgent(), lease_seconds=1) as cluster:
        a, b = cluster.sessions
        await start_turn(a)
        redis.client.config_set("maxmemory", 1)
        with trio.fail_after(20), pytest.raises(StoreError):
            await b.stop()
        await wait_until(lambda: not agent.running)
        redis.client.config_set("maxmemory", 0)
        assert get_terminal_reason(await collect_frames(b.attach())) == "store_error"


async def test_a_stop_holds_when_it_overtakes_its_send(redis, notification_mode):
    async with open_cluster(redis, agent := ControllableAgent(), **notification_mode) as cluster:
        a, b = cluster.sessions
        await b.stop("t")
        assert get_terminal_reason(await collect_frames(a.stream("hang", turn_id="t"))) == "stopped"
        assert agent.started == []


@pytest.mark.parametrize("was_running", [False, True])
async def test_a_late_notification_of_a_stop_spares_the_next_turn(redis, was_running):
    async with open_cluster(redis, agent := ControllableAgent(), lease_seconds=1) as cluster:
        (a, b), fault = cluster.sessions, NotificationFault(cluster.runtimes[1])
        if was_running:
            await start_turn(b)
        await b.stop()
        await start_turn(a)
        fault.release()
        await trio.sleep(0.2)
        assert agent.running == 1


@pytest.mark.parametrize("queued_on", [0, 1, 2])
async def test_a_stop_ends_turns_queued_on_any_node_and_frees_the_session(redis, queued_on):
    async with open_cluster(
        redis, agent := ControllableAgent(), count=3, lease_seconds=3000
    ) as cluster:
        a, b, _ = cluster.sessions
        for _ in range(10):
            await start_turn(a)
            async with cluster.sessions[queued_on].stream("queued", if_busy="queue") as queued:
                await b.stop()
                assert get_terminal_reason(await collect_frames(b.stream("next"))) == "complete"
                assert get_terminal_reason(await read_remaining(queued)) == "stopped"
        assert agent.started == ["hang", "next"] * 10


async def test_a_turn_queued_on_two_nodes_runs_once_and_is_stopped_on_both(redis):
    async with open_cluster(
        redis, agent := ControllableAgent(), count=3, lease_seconds=3000
    ) as cluster:
        a, b, c = cluster.sessions
        for round in range(10):
            await start_turn(a, turn_id=f"first {round}")
            again = {"if_busy": "queue", "turn_id": f"again {round}"}
            async with b.stream("hang", **again) as one, c.stream("hang", **again) as two:
                if stopped_early := round % 2:
                    await b.stop(again["turn_id"])
                await a.stop(f"first {round}")
                if not stopped_early:
                    assert await anext(one) == await anext(two)
                    await c.stop(again["turn_id"])
                frames = await read_remaining(one)
                assert (
                    await read_remaining(two) == frames and get_terminal_reason(frames) == "stopped"
                )
        assert len(agent.started) == 15


async def test_a_stop_ends_a_queued_turn_whose_node_is_not_notified(redis):
    async with open_cluster(
        redis, agent := ControllableAgent(), count=3, lease_seconds=3000
    ) as cluster:
        a, b, c = cluster.sessions
        await start_turn(a)
        NotificationFault(cluster.runtimes[0])  # so b keeps waiting
        async with b.stream("queued", turn_id="t", if_busy="queue") as waiting:
            await a.stop()
            assert (await a.turn("t")).ending.payload["reason"] == "stopped"
            await collect_frames(c.stream("next"))
            assert get_terminal_reason(await read_remaining(waiting)) == "stopped"
        assert agent.started == ["hang", "next"]


async def test_of_sends_to_every_node_exactly_one_runs(shared_store):
    async with open_cluster(shared_store, agent := ControllableAgent(), count=3) as cluster:

        async def send(session):
            with suppress(Conflict):
                await start_turn(session)

        for round in range(1, 11):
            async with trio.open_nursery() as nursery:
                for session in cluster.sessions:
                    nursery.start_soon(send, session)
            assert (len(agent.started), agent.running) == (round, 1)
            await cluster.sessions[round % 3].stop()


async def collect_from_every_node(cluster, open_stream):
    """Open a stream on every node concurrently, and return the frames of each."""
    found = []

    async def collect(session):
        async with open_stream(session) as reader:
            found.append(await read_remaining(reader))

    async with trio.open_nursery() as nursery:
        for session in cluster.sessions:
            nursery.start_soon(collect, session)
    return found


@pytest.mark.parametrize("if_busy", ["reject", "replace", "queue"])
async def test_a_send_repeated_on_every_node_is_one_turn(redis, notification_mode, if_busy):
    async with open_cluster(
        redis, agent := ControllableAgent(), count=3, **notification_mode
    ) as cluster:
        a, b, c = await collect_from_every_node(
            cluster, lambda s: s.stream("x|y", turn_id="t", if_busy=if_busy)
        )
        assert a == b == c and get_payloads(a) == ["x", "y"]
        assert agent.started == ["x|y"]
        with pytest.raises(Conflict):
            await collect_frames(cluster.sessions[1].stream("other", turn_id="t"))


async def test_an_approval_sent_to_every_node_runs_the_call_once(shared_store, notification_mode):
    decided = []

    async def agent(turn):
        decided.append(bool(turn.decision))
        await approval_agent(turn)

    async with open_cluster(shared_store, agent, count=3, **notification_mode) as cluster:
        requested = (await collect_frames(cluster.sessions[0].stream("refund")))[-1].payload[
            "interrupt_id"
        ]
        a, b, c = await collect_from_every_node(
            cluster, lambda session: session.resume(requested, "approve")
        )
        assert a == b == c and get_terminal_reason(a) == "complete"
        assert decided == [False, True]


async def test_turns_queued_on_every_node_run_one_at_a_time(redis, notification_mode):
    async with open_cluster(redis, counting_agent, count=3, **notification_mode) as cluster:
        turns = await collect_from_every_node(
            cluster, lambda s: s.stream("3 0.01", if_busy="queue")
        )
        assert sorted(map(get_event_ids, turns)) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]


async def test_a_send_replaces_a_turn_on_another_node(redis):
    async with open_cluster(redis, ControllableAgent(), lease_seconds=3000) as cluster:
        a, b = cluster.sessions
        async with a.stream("hang") as old:
            await anext(old)
            assert get_event_ids(await collect_frames(b.stream("new", if_busy="replace"))) == [3, 4]
            assert get_terminal_reason(await read_remaining(old)) == "stopped"


@pytest.mark.parametrize("queued_on", [0, 1, 2])
async def test_a_send_replaces_turns_queued_on_any_node(redis, queued_on):
    async with open_cluster(
        redis, agent := ControllableAgent(), count=3, lease_seconds=3000
    ) as cluster:
        a, b, _ = cluster.sessions
        for _ in range(10):
            await start_turn(a)
            async with cluster.sessions[queued_on].stream("queued", if_busy="queue") as queued:
                assert (
                    get_terminal_reason(await collect_frames(b.stream("new", if_busy="replace")))
                    == "complete"
                )
                assert get_terminal_reason(await read_remaining(queued)) == "stopped"
        assert agent.started == ["hang", "new"] * 10


async def test_of_replacing_sends_to_every_node_one_completes(redis):
    async with open_cluster(redis, counting_agent, count=3, lease_seconds=3000) as cluster:
        for _ in range(5):
            await start_turn(cluster.sessions[0], "1000 0.01")
            turns = await collect_from_every_node(
                cluster, lambda s: s.stream("2 0.01", if_busy="replace")
            )
            assert "complete" in map(get_terminal_reason, turns)


async def test_a_delete_that_races_an_approval_leaves_a_terminal_frame(redis):
    async def delete_after(seconds, session):
        await trio.sleep(seconds)
        await session.delete()

    async with open_cluster(redis, approval_agent, lease_seconds=3000) as cluster:
        for index in range(30):
            session = await cluster.runtimes[0].create_session()
            id = (await collect_frames(session.stream("refund")))[-1].payload["interrupt_id"]
            async with trio.open_nursery() as nursery:
                other = cluster.runtimes[1].session(session.id)
                nursery.start_soon(delete_after, index / 10_000, other)
                with suppress(NotFound):
                    async with session.resume(id, "approve") as reader:
                        await trio.sleep(index % 2 / 100)
                        assert get_terminal_reason(await read_remaining(reader)) in (
                            "stopped",
                            "complete",
                        )


async def test_a_delete_ends_the_turn_and_its_readers_everywhere(redis):
    async with open_cluster(
        redis, agent := ControllableAgent(), count=3, lease_seconds=3000
    ) as cluster:
        a, b, c = cluster.sessions
        async with a.stream("hang") as local, b.attach() as remote:
            assert await anext(local) == await anext(remote)
            await c.delete()
            assert agent.running == 0
            assert (
                get_terminal_reason(await read_remaining(local))
                == get_terminal_reason(await read_remaining(remote))
                == "stopped"
            )
        with pytest.raises(NotFound):
            await a.info()
        assert redis.client.keys(f"*{a.id}*") == []


async def test_another_user_cannot_reach_a_turn_through_another_node(redis):
    async with open_cluster(redis, agent := ControllableAgent()) as cluster:
        await start_turn(cluster.sessions[0])
        other_user = cluster.runtimes[1].session(cluster.sessions[0].id, user="other_user")
        for attempt in (
            other_user.stop,
            other_user.delete,
            lambda: collect_frames(other_user.attach()),
        ):
            with pytest.raises(NotFound):
                await attempt()
        assert agent.running == 1


async def test_a_slow_reader_keeps_its_frames_from_the_sweeps_of_other_nodes(redis):
    async with open_cluster(
        redis, counting_agent, replay_seconds=0.5, lease_seconds=0.5
    ) as cluster:
        a, b = cluster.sessions
        frames = await collect_frames(a.stream("3"))
        async with b.attach() as slow:
            unread = await cluster.runtimes[0].create_session()
            await collect_frames(unread.stream("3"))
            await wait_until(lambda: not redis.client.exists(f"trioflux:log:{unread.id}"))
            assert await read_remaining(slow) == frames


async def test_a_node_ends_a_turn_whose_start_was_applied_but_not_acknowledged(redis):
    """As when Redis takes a turn's first write, and goes away before it can answer."""
    async with open_cluster(redis, counting_agent, lease_seconds=0.5) as cluster:
        (a, b), store = cluster.sessions, cluster.runtimes[0].store
        async with a.stream("1 0.05") as reader:
            node_id = (await store.get_session(a.id)).turn.node
            await read_remaining(reader)
        record = await store.get_session(a.id)
        await store.write(build_start_change(record, node=node_id))
        async with b.attach() as reader:
            assert get_terminal_reason(await read_remaining(reader)) == "server_lost"


async def test_a_lost_lease_does_not_end_turns_that_keep_no_session(redis):
    async with open_cluster(
        redis, agent := ControllableAgent(), count=1, lease_seconds=1
    ) as cluster:
        (runtime,), (session,) = cluster.runtimes, cluster.sessions
        async with runtime.one_shot("hang"), session.stream("hang") as kept:
            redis.client.delete("trioflux:node_leases")
            assert get_terminal_reason(await read_remaining(kept)) == "server_lost"
            assert agent.running == 1


async def test_following_leaves_no_task_and_opens_no_connection(redis):
    async with open_cluster(redis, ControllableAgent()) as cluster:
        (here, there), tasks = cluster.runtimes, get_all_tasks()
        async with AsyncExitStack() as stack:
            for _ in range(50):
                await start_turn(session := await here.create_session(), detach_seconds=1)
                for _ in range(4):
                    await anext(await stack.enter_async_context(there.session(session.id).attach()))
            assert there.statistics().readers == 200
            assert redis.count_connections() == 4
        await wait_until(lambda: get_all_tasks() == tasks)
