import subprocess
import sys

import pytest
import trio

from support.agents import ControllableAgent, counting_agent, echo_agent
from support.observation import collect_frames, get_event_ids, get_payloads, get_terminal_reason
from trioflux import Gone, InvalidRequest, Message, NotFound, ToolCall, Unavailable, open_runtime
from trioflux.core.limits import CHANNEL_SIZE


async def test_ids_count_through_the_session_and_history_keeps_both_sides(autojump_clock):
    async with open_runtime(echo_agent) as runtime:
        session = await runtime.create_session()
        assert (await session.info()).status == "idle"
        first = await collect_frames(session.stream("a|b"))
        second = await collect_frames(session.stream("c", ["file-1"]))
        assert (get_event_ids(first), get_event_ids(second)) == ([1, 2, 3], [4, 5])
        assert first[-1].payload == {
            "reason": "complete",
            "usage": {"input_tokens": None, "output_tokens": None, "complete": False},
        }
        history = await session.messages()
        assert [(m.role, m.content) for m in history] == [
            ("user", "a|b"),
            ("assistant", "ab"),
            ("user", "c"),
            ("assistant", "c"),
        ]
        assert history[2].attachment_ids == ("file-1",)
        assert await session.messages(last=1) == history[-1:]
        info = await session.info()
        assert (info.status, info.last_event_id, info.ending) == ("done", "5", second[-1])


async def test_any_text_survives_in_frames_and_history(autojump_clock):
    parts = ['"\\', "\n\nid: 9\ndata: x\n\n", "\u2028\x85\0", "第一😀", "", "\ud800"]

    async def agent(turn):
        for part in parts:
            await turn.emit(part)

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        expected = [*parts[:-1], "\ufffd"]
        assert get_payloads(await collect_frames(session.stream("\udc00"))) == expected
        assert get_payloads(await collect_frames(session.attach(2))) == expected[2:]
        assert [m.content for m in await session.messages()] == ["\ufffd", "".join(expected)]


async def test_every_cursor_replays_to_the_next_terminal_frame(autojump_clock):
    async with open_runtime(counting_agent) as runtime:
        session = await runtime.create_session()
        assert (
            await collect_frames(session.attach()) == await collect_frames(session.attach(0)) == []
        )
        first, second = (
            await collect_frames(session.stream("3")),
            await collect_frames(session.stream("2 1")),
        )
        for cursor in range(8):
            expected = first[cursor:] if cursor < 4 else second[cursor - 4 :]
            assert await collect_frames(session.attach(str(cursor))) == expected
        assert await collect_frames(session.attach()) == second
        for cursor in (8, -1, "x", "1.0", "٣", "9" * 5000):
            with pytest.raises(InvalidRequest, match="cursor"):
                await collect_frames(session.attach(cursor))


async def test_a_long_turn_replays_whole_and_then_goes_live(autojump_clock):
    more = trio.Event()

    async def agent(turn):
        for number in range(30_000):
            await turn.emit(f"{number:50}")
        await more.wait()
        await turn.emit("live")

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        async with session.stream("go"):
            pass
        await trio.sleep(1)
        seen = []
        async with session.attach(0) as reader:
            async for frame in reader:
                seen.append(frame)
                if len(seen) == 30_000:
                    more.set()
        assert get_event_ids(seen) == list(range(1, 30_003))
        assert seen[-2].payload == "live"
        assert runtime.statistics().replays == 1


async def test_expired_frames_raise_gone_and_the_history_remains(autojump_clock):
    async with open_runtime(counting_agent, replay_seconds=300) as runtime:
        session = await runtime.create_session()
        frames = await collect_frames(session.stream("2", turn_id="t"))
        await trio.sleep(299)
        assert await collect_frames(session.attach(0)) == frames
        await trio.sleep(5)
        for stream in (session.attach(), session.attach(2), session.stream("2", turn_id="t")):
            with pytest.raises(Gone):
                await collect_frames(stream)
        assert await runtime.store.read_chunks(session.id, 0, 3) == []
        assert await collect_frames(session.attach(3)) == []
        turn = await session.turn(after=1)
        assert (turn.id, turn.ending, turn.messages[-1].content) == ("t", frames[-1], "12")
        assert get_event_ids(await collect_frames(session.stream("1"))) == [4, 5]


async def test_a_slow_reader_keeps_its_frames_past_expiry(autojump_clock):
    async with open_runtime(counting_agent, replay_seconds=0, stall_seconds=1) as runtime:
        session = await runtime.create_session()
        async with session.stream("20000") as reader:
            await trio.sleep(100)
            assert get_event_ids([frame async for frame in reader]) == list(range(1, 20_002))
        await trio.sleep(20)
        assert await runtime.store.read_chunks(session.id, 0, 20_001) == []


async def test_a_frozen_reader_blocks_the_agent_and_nothing_is_dropped(autojump_clock):
    agent = ControllableAgent()
    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        async with session.stream("flood") as reader:
            await trio.sleep(1)
            emitted, statistics = agent.emitted, session.statistics()
            assert statistics.agent_blocked and statistics.frames_in_channel == CHANNEL_SIZE
            await trio.sleep(30)
            assert agent.emitted == emitted < 3 * CHANNEL_SIZE
            before = trio.current_time()
            assert await session.stop()
            assert trio.current_time() == before and not agent.running
            frames = [frame async for frame in reader]
        assert get_payloads(frames) == [str(n) for n in range(1, emitted + 1)]
        assert get_terminal_reason(frames) == "stopped"


async def test_backpressure_follows_the_fastest_reader(autojump_clock):
    async with open_runtime(counting_agent) as runtime:
        session = await runtime.create_session()
        async with session.stream("50000") as frozen:
            before = trio.current_time()
            frames = await collect_frames(session.attach())
            assert len(frames) == 50_001 and trio.current_time() == before
            assert [frame async for frame in frozen] == frames


async def test_a_stalled_reader_is_detached_and_may_come_back(autojump_clock):
    async with open_runtime(counting_agent, stall_seconds=60) as runtime:
        session = await runtime.create_session()
        async with session.stream("9000") as reader:
            await trio.sleep(59)
            assert session.statistics().readers == 1 and session.statistics().agent_blocked
            await trio.sleep(2)
            assert session.statistics().readers == 0
            assert (await session.info()).status == "done"
            assert get_event_ids([frame async for frame in reader]) == list(range(1, 9002))


async def test_a_reader_that_is_only_slow_or_waiting_stays_attached(autojump_clock):
    async with open_runtime(counting_agent, stall_seconds=10, detach_seconds=0) as runtime:
        session = await runtime.create_session()
        assert get_terminal_reason(await collect_frames(session.stream("2 100"))) == "complete"
        async with session.stream("5000") as reader:
            for _ in range(20):
                await anext(reader)
                await trio.sleep(9)
            assert session.statistics().agent_blocked


async def test_silence_gives_heartbeats(autojump_clock):
    async with open_runtime(counting_agent, heartbeat_seconds=15) as runtime:
        session = await runtime.create_session()
        async with session.stream("1 40") as reader:
            started_at, seen = trio.current_time(), []
            for _ in range(3):
                chunk = await reader.read()
                seen.append((round(trio.current_time() - started_at), chunk is None))
        assert seen == [(15, True), (30, True), (40, False)]


async def test_a_cancelled_read_loses_nothing(autojump_clock):
    async with open_runtime(counting_agent) as runtime:
        session = await runtime.create_session()
        seen = []
        async with session.stream("20 1") as reader:
            while not (seen and seen[-1].is_terminal):
                with trio.move_on_after(0.5):
                    seen.append(await anext(reader))
        assert get_event_ids(seen) == list(range(1, 22))


async def test_past_max_readers_the_least_active_is_detached(autojump_clock):
    async with open_runtime(ControllableAgent(), max_readers=2) as runtime:
        session = await runtime.create_session()
        async with session.stream("hang") as first, session.attach() as second:
            await trio.sleep(1)
            await anext(first)
            async with session.attach() as third:
                assert [r.is_attached for r in (first, second, third)] == [True, False, True]


async def test_sessions_belong_to_their_user_and_list_in_pages(autojump_clock):
    async with open_runtime(ControllableAgent()) as runtime:
        created_ids = [(await runtime.create_session(user="ann")).id for _ in range(5)]
        listed, cursor = [], None
        for _ in range(3):
            page = await runtime.list_sessions(user="ann", limit=2, cursor=cursor)
            listed, cursor = listed + [each.id for each in page.sessions], page.next_cursor
        assert (listed, cursor) == (created_ids[::-1], None)
        async with runtime.session(created_ids[0], user="ann").stream("hang"):
            for user in ("bob", None):
                assert (await runtime.list_sessions(user=user)).sessions == []
                other_users_session = runtime.session(created_ids[0], user=user)
                for call in (
                    other_users_session.info,
                    other_users_session.messages,
                    other_users_session.stop,
                    other_users_session.delete,
                    other_users_session.turn,
                ):
                    with pytest.raises(NotFound):
                        await call()
                for stream in (
                    other_users_session.attach(),
                    other_users_session.stream("x"),
                    other_users_session.resume("i", "reject"),
                ):
                    with pytest.raises(NotFound):
                        await collect_frames(stream)
            assert runtime.statistics().live_turns == 1


async def test_a_session_starts_from_a_history_and_rewinds(autojump_clock):
    async def agent(turn):
        await turn.emit(",".join(message.content for message in turn.messages))

    async with open_runtime(agent) as runtime:
        given = [Message("user", "q1", "m1"), Message("assistant", "a1", "m2")]
        session = await runtime.create_session(history=given)
        assert get_payloads(await collect_frames(session.stream("q2", message_id="m3"))) == [
            "q1,a1,q2"
        ]
        edited = await collect_frames(session.stream("q2b", rewind_to="m3"))
        assert (get_payloads(edited), get_event_ids(edited)) == (["q1,a1,q2b"], [3, 4])
        with pytest.raises(NotFound, match="rewind_to"):
            await collect_frames(session.stream("x", rewind_to="m2"))
        await collect_frames(session.stream("anew", rewind_to="m1"))
        assert [m.content for m in await session.messages()] == ["anew", "anew"]
        for invalid in ([Message("assistant", "", tool_calls=(ToolCall("c", "f"),))], ["hi"]):
            with pytest.raises(InvalidRequest, match="history"):
                await runtime.create_session(history=invalid)


async def test_a_full_memory_store_refuses_new_work_and_keeps_the_old(autojump_clock):
    async with open_runtime(echo_agent, max_memory_bytes=100_000) as runtime:
        session = await runtime.create_session()
        frames = await collect_frames(session.stream("x" * 60_000))
        assert get_terminal_reason(frames) == "complete"
        for refused in (runtime.create_session, lambda: collect_frames(session.stream("more"))):
            with pytest.raises(Unavailable, match="max_memory_bytes"):
                await refused()
        assert await collect_frames(session.attach()) == frames
        await session.delete()
        await collect_frames((await runtime.create_session()).stream("room again"))


def test_embedding_imports_no_web_stack():
    code = "import sys, trioflux; print({'quart', 'hypercorn', 'pydantic'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
