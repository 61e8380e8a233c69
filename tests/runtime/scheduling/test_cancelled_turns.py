"""A turn that ends before it starts leaves only its terminal frame."""

import pytest
import trio

from support.agents import ControllableAgent, approval_agent
from support.observation import collect_frames, get_payloads, get_terminal_reason
from trioflux import NotFound, open_runtime


@pytest.mark.parametrize("cause", ["stop", "early stop", "no reader"])
async def test_it_neither_rewinds_nor_adds_its_message(cause, autojump_clock):
    async with open_runtime(agent := ControllableAgent()) as runtime:
        reports = []
        runtime.add_listener(reports.append)
        session = await runtime.create_session()
        await collect_frames(session.stream("first", message_id="m"))
        async with session.stream("hang", turn_id="running"):
            if cause == "early stop":
                await session.stop("edit")
            options = {"turn_id": "edit", "rewind_to": "m", "detach_seconds": 1}
            async with session.stream("edited", if_busy="queue", **options):
                if cause == "stop":
                    await session.stop("edit")
            await trio.sleep(0 if cause == "early stop" else 2)
            await session.stop("running")
        await trio.sleep(1)
        frames = await collect_frames(session.attach())
        assert [f.type for f in frames] == ["done"]
        assert get_terminal_reason(frames) == reports[-1].reason
        assert get_terminal_reason(frames) == ("abandoned" if cause == "no reader" else "stopped")
        assert [m.content for m in await session.messages()] == ["first", "first", "hang", "so far"]
        assert agent.started == ["first", "hang"]


@pytest.mark.parametrize("answer", ["approve", "new message"])
async def test_it_leaves_an_approval_pending(answer, autojump_clock):
    async def agent(turn):
        await trio.sleep(1)
        await approval_agent(turn)

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        async with (
            session.stream("refund", turn_id="first") as first,
            session.stream("never", turn_id="queued", if_busy="queue") as queued,
        ):
            await session.stop("queued")
            interrupt = [frame async for frame in first][-1].payload
            assert get_terminal_reason([frame async for frame in queued]) == "stopped"
        info = await session.info()
        assert (info.status, info.interrupt) == ("interrupted", interrupt)
        if answer == "approve":
            frames = await collect_frames(session.resume(interrupt["interrupt_id"], "approve"))
            assert get_payloads(frames, "turn.tool_result")[0]["result"] == {"refunded": 5}
        else:
            await collect_frames(session.stream("no"))
            result = (await session.messages())[2]
            assert (result.status, result.turn_id, result.decision) == (
                "rejected",
                "first",
                "reject",
            )


async def test_a_decision_that_is_stopped_early_runs_no_call(autojump_clock):
    async with open_runtime(approval_agent) as runtime:
        session = await runtime.create_session()
        id = (await collect_frames(session.stream("refund")))[-1].payload["interrupt_id"]
        await session.stop(id)
        frames = await collect_frames(session.resume(id, "approve"))
        assert get_terminal_reason(frames) == "stopped" and "not run" in frames[0].payload["result"]
        assert (await session.info()).interrupt is None


async def test_a_replace_with_an_unknown_rewind_stops_nothing(autojump_clock):
    async with open_runtime(agent := ControllableAgent()) as runtime:
        session = await runtime.create_session()
        async with session.stream("hang"):
            with pytest.raises(NotFound, match="rewind_to"):
                await collect_frames(session.stream("b", if_busy="replace", rewind_to="unknown"))
            await trio.sleep(1)
            assert agent.running == 1
