"""A resumable turn continues after a crash or a handover."""

import math

import pytest
import trio

from support.crashes import PersistentMemoryStore, crash_and_restart
from support.observation import collect_frames, get_event_ids, get_payloads, get_terminal_reason
from trioflux import HandedOver, ToolCall, open_runtime, resumable


@resumable
async def count_to_five(turn):
    for number in "12345":
        await turn.emit(number)
        await trio.sleep(1)


async def test_a_reader_sees_one_turn_across_two_crashes(autojump_clock):
    async with crash_and_restart(count_to_five, 1.5, 2.5) as session:
        frames = await collect_frames(session.attach(0))
        assert (get_payloads(frames), get_event_ids(frames)) == ([*"12345"], [1, 2, 3, 4, 5, 6])
        assert (get_terminal_reason(frames), frames[-1].payload["attempts"]) == ("complete", 3)
        assert [message.content for message in await session.messages()] == ["go", "12345"]


async def test_max_attempts_ends_a_turn_that_keeps_crashing(autojump_clock):
    async with crash_and_restart(count_to_five, 1.5, 0.5, 0.5) as session:
        frames = await collect_frames(session.attach(0))
        assert (get_payloads(frames), get_terminal_reason(frames)) == (["1", "2"], "server_lost")


async def test_the_first_deadline_applies(autojump_clock, monkeypatch):
    monkeypatch.setattr("time.time", trio.current_time)  # so that the runtimes share a clock
    monkeypatch.setattr("time.perf_counter", trio.current_time)
    async with crash_and_restart(count_to_five, 2.5, max_wall_seconds=6) as session:
        assert get_terminal_reason(await collect_frames(session.attach(0))) == "wall_clock"
        assert trio.current_time() == pytest.approx(6)


async def test_parallel_steps_run_once_and_keep_their_output_and_state(autojump_clock):
    started = []

    async def work(turn, name, seconds):
        started.append(name)
        for _ in range(2):
            await turn.emit(name)
            await trio.sleep(seconds)
        turn.state.setdefault("done", []).append(name)
        return {"name": name}

    @resumable
    async def agent(turn):
        turn.state["runs"] = turn.state.get("runs", 0) + 1
        async with trio.open_nursery() as nursery:
            for name, seconds in [("a", 1), ("b", 2.2), ("c", 4)]:
                nursery.start_soon(turn.run_step, name, work, turn, name, seconds)
        await turn.emit((await turn.run_step("last", work, turn, "d", 0))["name"].upper())

    async with crash_and_restart(agent, 3) as session:
        frames = await collect_frames(session.attach(0))
        assert sorted(get_payloads(frames)) == [*"Daabbccdd"]
        assert sorted(started) == [*"abbccd"]
        assert await session.get_state() == {"runs": 1, "done": [*"abcd"]}


@pytest.mark.parametrize(
    ("second_attempt", "expected"),
    [
        (["H", "ello wor", "ld"], "complete"),
        (["Hello there"], "replay_mismatch"),
        (["Hello"], "replay_mismatch"),
    ],
)
async def test_repeated_text_is_compared_by_content(second_attempt, expected, autojump_clock):
    @resumable
    async def agent(turn):
        for text in ["Hello", " w"] if turn.attempt == 1 else second_attempt:
            await turn.emit(text)
        await trio.sleep(2)

    async with crash_and_restart(agent, 1) as session:
        frames = await collect_frames(session.attach(0))
        assert get_terminal_reason(frames) == expected
        assert "".join(get_payloads(frames)) == "Hello w" + "orld" * (expected == "complete")


@pytest.mark.parametrize(("names", "result"), [("aa", 1), ("a", object())])
async def test_a_duplicate_name_or_a_result_that_is_not_json_fails(names, result, caplog):
    async def agent(turn):
        for name in names:
            await turn.run_step(name, lambda: result)

    async with open_runtime(agent) as runtime:
        assert get_terminal_reason(await collect_frames(runtime.one_shot("go"))) == "agent_error"
    assert ("twice with the name 'a'" if result == 1 else "step 'a' must be JSON") in caplog.text


async def test_each_call_runs_at_most_once_unless_it_is_idempotent(autojump_clock):
    runs = []

    async def run_call(turn, call):
        await trio.sleep(5 if call.id == "waiting" else 0)
        await turn.start_call(call, idempotent=call.id == "idempotent")
        runs.append((call.id, call.idempotency_key))
        await trio.sleep(0 if call.id == "finished" else 5)
        await turn.add_result(call, "ran")

    @resumable
    async def agent(turn):
        ids = ("finished", "started", "idempotent", "waiting")
        await turn.end_step([ToolCall(id, "f") for id in ids], defer=True)
        async with trio.open_nursery() as nursery:
            for call in turn.open_calls:
                nursery.start_soon(run_call, turn, call)

    async with crash_and_restart(agent, 1) as session:
        results = get_payloads(await collect_frames(session.attach(0)), "turn.tool_result")
    assert [(each["id"], each["status"]) for each in results] == [
        ("finished", "ok"),
        ("started", "unknown"),
        ("idempotent", "ok"),
        ("waiting", "ok"),
    ]
    assert sorted(id for id, _ in runs) == [
        "finished",
        "idempotent",
        "idempotent",
        "started",
        "waiting",
    ]
    assert len({key for _, key in runs}) == 4


async def test_a_handover_is_not_counted_and_does_not_look_finished(autojump_clock, nursery):
    async def read(session):
        with pytest.raises(HandedOver):
            await collect_frames(session.attach())
        outcomes.append("handed over")

    store, outcomes = PersistentMemoryStore(), []
    for _ in range(3):
        async with open_runtime(count_to_five, store=store, max_attempts=1) as runtime:
            for turn_id in "tu":
                options = {"turn_id": turn_id, "create": True, "if_busy": "queue"}
                async with runtime.session("s").stream("go", **options):
                    pass
            nursery.start_soon(read, runtime.session("s"))
            await trio.sleep(1.5)
    async with open_runtime(count_to_five, store=store, max_attempts=1) as runtime:
        for cursor in (0, 6):
            frames = await collect_frames(runtime.session("s").attach(cursor))
            assert (get_payloads(frames), get_terminal_reason(frames)) == ([*"12345"], "complete")
    assert outcomes == ["handed over"] * 3


async def test_a_stop_holds_while_no_node_owns_the_turn(autojump_clock):
    store = PersistentMemoryStore()
    async with open_runtime(count_to_five, store=store) as runtime:
        session = runtime.session("s")
        async with session.stream("go", create=True):
            await trio.sleep(0.5)
        await runtime.drain(0)
        assert await session.stop()
        frames = await collect_frames(session.attach(0))
        assert (get_payloads(frames), get_terminal_reason(frames)) == (["1"], "stopped")


async def test_recovery_respects_admission(autojump_clock):
    store = PersistentMemoryStore()
    async with open_runtime(count_to_five, store=store) as runtime:
        for id in "abcde":
            async with runtime.session(id).stream("go", create=True):
                pass
    async with open_runtime(count_to_five, store=store, max_live_turns=2) as runtime:
        await trio.sleep(1)
        assert runtime.statistics().live_turns == 2
        await trio.sleep(20)
        assert [each.status for each in (await runtime.list_sessions()).sessions] == ["done"] * 5


async def test_an_agent_can_run_on_with_no_reader(autojump_clock):
    async def agent(turn):
        turn.detach_seconds = math.inf
        await trio.sleep(500)

    async with open_runtime(agent) as runtime:
        async with (session := await runtime.create_session()).stream("go"):
            pass
        await trio.sleep(501)
        assert (await session.info()).ending.payload["reason"] == "complete"
