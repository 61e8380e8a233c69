"""Seeded mixes of sends, queues, rewinds, decisions, stalls, stops and deletes, on every store."""

import itertools
import random
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress

import pytest
import trio

from support.observation import (
    collect_frames,
    get_all_tasks,
    get_event_ids,
    get_payloads,
    get_terminal_reason,
    wait_until,
)
from support.redis_server import RedisServer
from trioflux import Conflict, Gone, NotFound, ToolCall, open_runtime
from trioflux.core.limits import CHANNEL_SIZE

WALL_SECONDS = 40


def assert_valid_for_provider(messages, pending_allowed):
    """Each call is directly followed by its one result."""
    open_ids = set()
    for index, message in enumerate(messages):
        if message.role == "tool":
            assert message.tool_call_id in open_ids
            open_ids.remove(message.tool_call_id)
        elif open_ids:  # only a tool's own text may follow a call that awaits its decision
            assert pending_allowed
            assert all(m.role == "assistant" and not m.tool_calls for m in messages[index:])
        else:
            open_ids = {call.id for call in message.tool_calls}
    assert pending_allowed or not open_ids


class Simulation:
    def __init__(self, seed, time_scale):
        self.rng = random.Random(seed)
        self.time_scale = time_scale
        self.turn_ids = (f"t{n}" for n in itertools.count())
        self.run_counts, self.call_counts, self.running = Counter(), Counter(), {}
        self.emitted = defaultdict(list)
        self.rewinds, self.stopped_while_queued = {}, set()
        self.steering_ids = defaultdict(list)
        self.sent, self.views, self.deleted, self.agent_failures = [], [], set(), []

    async def sleep(self, *choices):
        await trio.sleep(self.rng.choice(choices) * self.time_scale)

    async def run_agent(self, turn):
        self.run_counts[turn.id] += 1
        try:
            assert turn.session_id not in self.running.values()
            self.running[turn.id] = turn.session_id
            turn.state.setdefault("turn_ids", []).append(turn.id)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                await self.run_steps(turn)
                nursery.cancel_scope.cancel()
        except* AssertionError as error:
            self.agent_failures.append(error)
        finally:
            self.running.pop(turn.id, None)

    async def emit(self, turn):
        await turn.emit(text := f"{len(self.emitted[turn.id])},")
        self.emitted[turn.id].append(text)

    async def run_steps(self, turn):
        choose, started_at = self.rng.choice, trio.current_time()
        await self.run_calls(turn)
        for step in range(choose([0, 1, 3, 6])):
            assert_valid_for_provider(turn.messages, pending_allowed=False)
            assert turn.messages[-1].role != "assistant"
            if self.time_scale == 1:
                assert trio.current_time() - started_at <= WALL_SECONDS
            for _ in range(choose([1, 1, 1, 5, 5, 1400])):
                await self.emit(turn)
            await self.sleep(0, 0, 1, 15)
            if choose([True, False]):
                names = [choose(["plain", "plain", "gated"]) for _ in range(choose([1, 3]))]
                calls = [ToolCall(f"{turn.id}.{step}.{n}", name) for n, name in enumerate(names)]
                await turn.end_step(calls)
                await self.run_calls(turn)
        if choose([True, False, False, False]):
            raise ValueError("planned")

    async def run_calls(self, turn):
        for call in turn.open_calls:
            if call.name == "plain" or (turn.decision and turn.decision.call.id == call.id):
                await turn.start_call(call)
                self.call_counts[call.id] += 1
                await self.sleep(0, 3)
                if self.rng.random() < 0.3:
                    assert await turn.run_subagent(call, self.run_child, "task") == "task"
                if self.rng.random() < 0.5:
                    await self.emit(turn)
                await turn.add_result(call, "ok")
        for call in turn.open_calls:
            await turn.interrupt(call)

    async def run_child(self, turn):
        await turn.emit_data("progress", 0, id="child")
        await self.sleep(0, 3)
        await turn.emit(turn.content)

    async def steer(self, session):
        id = f"s{next(self.turn_ids)}"
        async with session.stream("steer", if_busy="steer", turn_id=id, message_id=id):
            self.steering_ids[session.id].append(id)

    async def run_user(self, sessions):
        weights = {self.send: 8, self.decide: 5, self.rewind: 2, self.repeat: 3, self.stop: 3}
        weights |= {self.steer: 3, self.delete: 0.5}
        for action in self.rng.choices(list(weights), weights.values(), k=7):
            await self.sleep(0, 0, 1, 10)
            with suppress(Conflict, NotFound, Gone):
                await action(session := self.rng.choice(sessions))
                assert_valid_for_provider(await session.messages(), pending_allowed=True)

    async def send(self, session, turn_id=None):
        turn_id = turn_id or next(self.turn_ids)
        self.sent.append((session, turn_id))
        if_busy = self.rng.choice(["reject", "replace", "queue", "queue"])
        options = {"turn_id": turn_id, "if_busy": if_busy, "rewind_to": self.rewinds.get(turn_id)}
        await self.read(
            session, turn_id, lambda after: session.stream("go", after=after, **options)
        )

    async def rewind(self, session):
        if user_ids := [m.id for m in await session.messages() if m.content == "go"]:
            self.rewinds[turn_id := next(self.turn_ids)] = self.rng.choice(user_ids)
            await self.send(session, turn_id)

    async def decide(self, session):
        if interrupt := (await session.info()).interrupt:
            id, decision = interrupt["interrupt_id"], self.rng.choice(["approve", "reject"])
            await self.read(session, id, lambda after: session.resume(id, decision, after=after))

    async def read(self, session, turn_id, open_stream):
        """Read a turn to its end through disconnects and stalls, or leave it."""
        choose, seen = self.rng.choice, []
        self.views.append((session.id, turn_id, seen))
        while not (seen and seen[-1].is_terminal) and self.rng.random() < 0.9:
            cursor = seen[-1].event_id if seen else None
            stream = session.attach(cursor) if seen and choose([0, 1]) else open_stream(cursor)
            with trio.move_on_after(choose([0, 0.5, 5, 1000]) * self.time_scale):
                async with stream as reader:
                    async for frame in reader:
                        seen.append(frame)
                        if self.rng.random() < 2 / (len(seen) + 10) ** 1.2:
                            await self.sleep(1, 30)
                        assert session.statistics().frames_in_channel <= CHANNEL_SIZE
            await self.sleep(0, 0, 12)

    async def repeat(self, _):
        if self.sent:
            await self.send(*self.rng.choice(self.sent))

    async def stop(self, session):
        if self.sent and self.rng.random() < 0.5:
            session, turn_id = self.rng.choice(self.sent[-3:])
            ahead = {turn for turn, owner in self.running.items() if owner == session.id}
            stopped = await session.stop(turn_id)
            assert turn_id not in self.running
            if stopped and ahead & self.running.keys():
                self.stopped_while_queued.add(turn_id)
        else:
            before = {turn for turn, owner in self.running.items() if owner == session.id}
            await session.stop()
            assert not before & self.running.keys()

    async def delete(self, session):
        self.deleted.add(session.id)
        await session.delete()

    async def check_session(self, session):
        log, turns = [], {}
        while True:
            async with session.attach(len(log)) as reader:
                frames = [frame async for frame in reader]
            if not frames:
                break
            assert get_terminal_reason(frames) != "server_lost" and "usage" in frames[-1].payload
            assert get_payloads(frames) == self.emitted[reader.turn_id]
            assert reader.turn_id not in turns
            turns[reader.turn_id] = frames
            log += frames
        assert get_event_ids(log) == list(range(1, len(log) + 1))
        for session_id, turn_id, seen in self.views:
            if session_id == session.id and (stored := [f for f in seen if f.event_id]):
                assert stored == turns[turn_id][: len(stored)]

        history, info = await session.messages(), await session.info()
        assert_valid_for_provider(history, pending_allowed=info.status == "interrupted")
        assert len({message.id for message in history}) == len(history)
        kept_turn_ids = {message.turn_id for message in history}
        actual, expected = [m.turn_id for m in history if m.content == "go"], []
        # A turn that is stopped during its first write has its message, though no agent ran.
        stored = {*actual, *(id.removesuffix("-0") for id in self.rewinds.values())}
        assert not stored & self.stopped_while_queued
        for turn_id, frames in turns.items():
            if turn_id.startswith("t") and (self.run_counts[turn_id] or turn_id in stored):
                if turn_id in self.rewinds:
                    del expected[expected.index(self.rewinds[turn_id].removesuffix("-0")) :]
                expected.append(turn_id)
            if turn_id in kept_turn_ids:
                own = (m for m in history if m.turn_id == turn_id and m.role == "assistant")
                assert "".join(m.content for m in own) == "".join(get_payloads(frames))
        assert actual == expected

        ran_ids = [id for id in turns if self.run_counts[id] and id in kept_turn_ids]
        assert (await session.get_state()).get("turn_ids", []) == ran_ids
        delivered = Counter(message.id for message in await session.messages(superseded=True))
        counts = {delivered[id] for id in self.steering_ids[session.id]}
        assert counts <= ({0, 1} if info.status == "interrupted" else {1})


async def simulate(seed, stores, time_scale):
    simulation, outside = Simulation(seed, time_scale), get_all_tasks()
    seconds = {"detach_seconds": 10, "stall_seconds": 20, "max_wall_seconds": WALL_SECONDS}
    limits = {name: value * time_scale for name, value in seconds.items()}
    async with AsyncExitStack() as stack:
        runtimes = [
            await stack.enter_async_context(
                open_runtime(simulation.run_agent, store=store, replay_seconds=10**6, **limits)
            )
            for store in stores
        ]
        session_ids = [(await runtimes[0].create_session()).id for _ in range(3)]
        sessions = [runtime.session(id) for runtime in runtimes for id in session_ids]
        idle = get_all_tasks()
        with trio.fail_after(10**5 if time_scale == 1 else 120):
            async with trio.open_nursery() as nursery:
                for _ in range(4):
                    nursery.start_soon(simulation.run_user, sessions)
        await trio.sleep(11 * time_scale)
        await wait_until(lambda: get_all_tasks() == idle)
        assert not simulation.running and not simulation.agent_failures
        for runtime in runtimes:
            assert (runtime.statistics().live_turns, runtime.statistics().readers) == (0, 0)
        assert {*simulation.run_counts.values(), *simulation.call_counts.values()} <= {0, 1}
        for session in sessions[:3]:
            if session.id in simulation.deleted:
                with pytest.raises(NotFound):
                    await collect_frames(session.attach())
            else:
                await simulation.check_session(session)
    assert get_all_tasks() == outside


@pytest.mark.parametrize("seed", range(40))
async def test_promises_hold_in_memory(seed, caplog, autojump_clock):
    await simulate(seed, ["memory"], 1)
    assert "runtime failed" not in caplog.text


@pytest.mark.parametrize("seed", range(4))
async def test_promises_hold_on_sqlite(seed, caplog, tmp_path):
    await simulate(seed, [tmp_path / "store.db"], 0.002)
    assert "runtime failed" not in caplog.text


@pytest.mark.parametrize("seed", range(4))
async def test_promises_hold_on_two_redis_nodes(seed, caplog):
    with RedisServer() as redis:
        await simulate(seed, [redis.url] * 2, 0.002)
    assert "runtime failed" not in caplog.text
