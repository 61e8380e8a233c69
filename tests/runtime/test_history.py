"""The history: rewinds, and rebuilding the frames that follow a cursor."""

import itertools
import random

import pytest
import trio

from support.agents import echo_agent
from support.observation import collect_frames
from trioflux import Frame, ToolCall, open_runtime

TEXTS = ["a", "a", "", '"\\\n', "第😀", "\u2028"]


def summarize(frames):
    """What a reader ends up with: each kind of text joined, and the other frames in order."""
    texts = [[f.payload for f in frames if f.type == kind] for kind in ("content", "reasoning")]
    others = [f for f in frames if f.type not in ("content", "reasoning", "custom")]
    return [*map("".join, texts), others]


@pytest.mark.parametrize("seed", range(20))
async def test_the_frames_after_any_cursor_are_rebuilt_exactly(seed, autojump_clock):
    rng, call_ids = random.Random(seed), map(str, itertools.count())

    async def emit_some(turn):
        for _ in range(rng.randrange(4)):
            emit = rng.choice([turn.emit, turn.emit, turn.emit_reasoning, turn.emit_custom])
            await emit(rng.choice(TEXTS))

    async def agent(turn):
        for _ in range(rng.randrange(4)):
            await emit_some(turn)
            await turn.end_step([ToolCall(next(call_ids), "f") for _ in range(rng.randrange(3))])
            for call in turn.open_calls:
                await emit_some(turn)
                if rng.random() < 0.1:
                    await turn.interrupt(call)
                await turn.add_result(call, rng.choice(["5", 5, {"a": [None]}]))
        await emit_some(turn)

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        turns = [await collect_frames(session.stream("go", turn_id=id)) for id in "tu"]
        await trio.sleep(1000)
        for turn_id, frames in zip("tu", turns, strict=True):
            for index in range(len(frames) + 1):
                cursor = int(frames[0].event_id) - 1 + index
                rebuilt = (await session.turn(turn_id, after=cursor)).frames
                assert summarize(rebuilt) == summarize(frames[index:])


async def test_a_turn_that_was_rewound_has_only_its_terminal_frame():
    async with open_runtime(echo_agent) as runtime:
        session = await runtime.create_session()
        frames = await collect_frames(session.stream("a|b", turn_id="t", message_id="m"))
        assert (await session.turn("t", after=1)).frames == [
            Frame("content", None, "b"),
            frames[-1],
        ]
        await collect_frames(session.stream("c", rewind_to="m"))
        assert (await session.turn("t", after=0)).frames == frames[-1:]


@pytest.mark.parametrize("seed", range(5))
async def test_rewinds_hide_messages_and_delete_none(seed):
    rng, expected = random.Random(seed), []
    async with open_runtime(echo_agent) as runtime:
        session = await runtime.create_session()
        for id in map(str, range(20)):
            rewind_to = rng.choice([None, None, *expected[-4:]])
            await collect_frames(session.stream(id, message_id=id, rewind_to=rewind_to))
            expected = [*expected[: expected.index(rewind_to) if rewind_to else None], id, id]
            assert [message.content for message in await session.messages()] == expected
            last = rng.randrange(8)
            tail = expected[max(len(expected) - last, 0) :]
            assert [message.content for message in await session.messages(last)] == tail
        assert len(await runtime.store.list_messages(session.id, 0, 100)) == 40
