import pytest
import trio

from support.agents import ControllableAgent, approval_agent, counting_agent
from support.observation import collect_frames, get_event_ids, get_payloads, get_terminal_reason
from trioflux import Conflict, InvalidRequest, RateLimited, ToolCall, Unavailable, open_runtime


async def collect_concurrently(*streams):
    """Open all `streams` concurrently, and return each one's frames or its `Conflict`."""
    results = [None] * len(streams)

    async def run(index):
        try:
            results[index] = await collect_frames(streams[index])
        except Conflict as error:
            results[index] = error

    async with trio.open_nursery() as nursery:
        for index in range(len(streams)):
            nursery.start_soon(run, index)
    return results


async def test_a_turn_id_runs_once_however_it_is_repeated(autojump_clock):
    agent = ControllableAgent()
    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        first, *others = await collect_concurrently(
            *(session.stream("a|b", turn_id="t") for _ in range(5))
        )
        assert others == [first] * 4
        await collect_frames(session.stream("later"))
        assert await collect_frames(session.stream("a|b", turn_id="t", after=1)) == first[1:]
        with pytest.raises(Conflict, match="other content"):
            await collect_frames(session.stream("other", turn_id="t"))
        assert agent.started == ["a|b", "later"]


async def test_of_concurrent_sends_one_runs_and_the_rest_are_refused(autojump_clock):
    async with open_runtime(counting_agent) as runtime:
        session = await runtime.create_session()
        results = await collect_concurrently(*(session.stream("1 1") for _ in range(5)))
        assert sum(isinstance(each, Conflict) for each in results) == 4
        assert len(await session.messages()) == 2


async def test_replace_stops_what_runs_and_waits(autojump_clock):
    agent = ControllableAgent()
    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        async with session.stream("hang") as first, session.stream("b", if_busy="queue") as queued:
            await anext(first)
            third = await collect_frames(session.stream("c", if_busy="replace"))
            assert [get_terminal_reason([frame async for frame in r]) for r in (first, queued)] == [
                "stopped"
            ] * 2
        assert (get_payloads(third), get_event_ids(third), agent.started) == (
            ["c"],
            [4, 5],
            ["hang", "c"],
        )


async def test_the_queue_is_ordered_and_bounded(autojump_clock):
    async with open_runtime(counting_agent, max_queued_turns=2, max_wall_seconds=15) as runtime:
        session = await runtime.create_session()
        async with (
            session.stream("1 10"),
            session.stream("2 5", if_busy="queue") as second,
            session.stream("1", if_busy="queue", turn_id="t") as third,
        ):
            assert session.statistics().queued_turns == 2
            with pytest.raises(Conflict, match="max_queued_turns"):
                await collect_frames(session.stream("1", if_busy="queue"))
            again = await collect_frames(session.stream("1", if_busy="queue", turn_id="t"))
            assert get_event_ids([frame async for frame in second]) == [3, 4, 5]
            assert get_event_ids([frame async for frame in third]) == get_event_ids(again) == [6, 7]


async def test_a_named_stop_does_not_affect_other_turns(autojump_clock):
    agent = ControllableAgent()
    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        await collect_frames(session.stream("old", turn_id="old"))
        async with (
            session.stream("hang", turn_id="running"),
            session.stream("b", turn_id="b", if_busy="queue") as second,
            session.stream("c", if_busy="queue") as third,
        ):
            assert not await session.stop("old")
            assert await session.stop("b")
            assert (await session.info()).status == "running"
            assert await session.stop("running")
            assert get_terminal_reason([frame async for frame in second]) == "stopped"
            assert get_terminal_reason([frame async for frame in third]) == "complete"
        assert "b" not in agent.started


@pytest.mark.parametrize("send_delay", range(-8, 8))
async def test_a_stop_applies_however_it_races_its_send(send_delay, autojump_clock):
    async def after(checkpoints, action):
        for _ in range(checkpoints):
            await trio.lowlevel.checkpoint()
        await action()

    async with open_runtime(ControllableAgent()) as runtime:
        session = await runtime.create_session()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                after, send_delay, lambda: collect_frames(session.stream("hang", turn_id="t"))
            )
            nursery.start_soon(after, -send_delay, lambda: session.stop("t"))
        assert get_terminal_reason(await collect_frames(session.attach())) == "stopped"


async def test_live_turns_are_bounded_but_stops_and_reconnects_are_not(autojump_clock):
    async with open_runtime(ControllableAgent(), max_live_turns=1) as runtime:
        session = await runtime.create_session()
        async with session.stream("hang", turn_id="t"):
            with pytest.raises(Unavailable, match="max_live_turns"):
                await collect_frames(runtime.one_shot("x"))
            async with session.attach(), session.stream("hang", turn_id="t"):
                assert await session.stop()
        assert get_terminal_reason(await collect_frames(runtime.one_shot("x"))) == "complete"


async def test_each_user_has_a_rate_limit(autojump_clock):
    async with open_runtime(ControllableAgent(), max_turns_per_minute=3) as runtime:
        for user in ["ann"] * 3 + ["bob"] + [None] * 5:
            await collect_frames(runtime.one_shot("x", user=user))
        with pytest.raises(RateLimited) as refused:
            await collect_frames(runtime.one_shot("x", user="ann"))
        assert refused.value.retry_after == pytest.approx(20)
        await trio.sleep(20)
        assert (
            get_terminal_reason(await collect_frames(runtime.one_shot("x", user="ann")))
            == "complete"
        )


@pytest.mark.parametrize(
    "invalid",
    [
        {"content": ""},
        {"content": 5},
        {"attachment_ids": "file"},
        {"turn_id": ""},
        {"turn_id": "a\nb"},
        {"turn_id": "x" * 201},
        {"if_busy": "wait"},
        {"detach_seconds": -1},
    ],
)
async def test_a_bad_send_names_its_field(invalid, autojump_clock):
    async with open_runtime(ControllableAgent()) as runtime:
        session = await runtime.create_session()
        with pytest.raises(InvalidRequest, match=next(iter(invalid))):
            await collect_frames(session.stream(**{"content": "x", **invalid}))


async def create_interrupted_session(runtime):
    session = await runtime.create_session()
    frames = await collect_frames(session.stream("refund me"))
    info = await session.info()
    assert (info.status, info.interrupt) == ("interrupted", frames[-1].payload)
    return session, info.interrupt["interrupt_id"]


async def test_a_decision_runs_once_and_any_other_is_refused(autojump_clock):
    async with open_runtime(approval_agent) as runtime:
        session, id = await create_interrupted_session(runtime)
        assert runtime.statistics().live_turns == 0
        first, second = await collect_concurrently(
            *(session.resume(id, "approve", {"amount": 2}) for _ in "ab")
        )
        assert first == second
        assert get_payloads(first, "turn.tool_result")[0]["result"] == {"refunded": 2}
        for other in ((id, "reject"), (id, "approve"), ("unknown", "approve")):
            with pytest.raises(Conflict):
                await collect_frames(session.resume(*other))
        (result,) = [m for m in await session.messages() if m.role == "tool"]
        assert (result.decision, result.modified_args) == ("approve", {"amount": 2})


@pytest.mark.parametrize("how", ["decision", "new message"])
async def test_a_rejected_call_gets_a_result_and_is_not_run(how, autojump_clock):
    async with open_runtime(approval_agent) as runtime:
        session, id = await create_interrupted_session(runtime)
        await collect_frames(
            session.resume(id, "reject") if how == "decision" else session.stream("no")
        )
        result = (await session.messages())[2]
        assert (result.tool_call_id, result.is_error, result.decision) == ("c1", True, "reject")
        with pytest.raises(Conflict):
            await collect_frames(session.resume(id, "approve"))


async def test_too_deep_arguments_leave_the_approval_pending(autojump_clock):
    deep = {}
    for _ in range(200):
        deep = {"a": deep}
    async with open_runtime(approval_agent) as runtime:
        session, id = await create_interrupted_session(runtime)
        with pytest.raises(InvalidRequest, match="nest"):
            await collect_frames(session.resume(id, "approve", deep))
        assert (
            get_terminal_reason(await collect_frames(session.resume(id, "approve"))) == "complete"
        )


async def test_a_stop_gives_every_open_call_a_result(autojump_clock):
    async def agent(turn):
        calls = [ToolCall(id, "f") for id in ("finished", "started", "waiting")]
        await turn.end_step(calls)
        await turn.add_result(calls[0], "ok")
        turn.begin_call(calls[1])
        await trio.sleep_forever()

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        async with session.stream("go") as reader:
            await trio.sleep(1)
            await session.stop()
            results = get_payloads([frame async for frame in reader], "turn.tool_result")
        history = (await session.messages())[2:]
    assert [m.content for m in history] == [result["result"] for result in results]
    assert history[0].content == "ok" and history[-1].reason == "stopped"
    assert "outcome unknown" in history[1].content and "not run" in history[2].content


async def test_a_turn_with_no_session_cannot_interrupt(autojump_clock):
    async with open_runtime(approval_agent) as runtime:
        assert (
            get_terminal_reason(await collect_frames(runtime.one_shot("refund me")))
            == "approval_required"
        )
