"""Session calls that the protocols rely on, through the embedded API."""

import pytest
import trio

import trioflux
from support.observation import collect_frames
from trioflux.core.encoding import encode_json
from trioflux.core.errors import Conflict, InvalidRequest
from trioflux.core.frames import Chunk, Ending
from trioflux.core.messages import Message, ToolCall

INITIAL_HISTORY = [Message("user", "first"), Message("assistant", "one")]


async def repeat_history(turn):
    await turn.emit("|".join(message.content for message in turn.messages))


async def test_a_history_sent_with_a_message_starts_only_an_empty_session():
    async with trioflux.open_runtime(repeat_history) as runtime:
        session = await runtime.create_session()
        with pytest.raises(InvalidRequest, match="history"):
            await collect_frames(session.stream("a", history=[Message("tool", "stray")]))
        assert (await collect_frames(session.stream("a", history=INITIAL_HISTORY)))[
            0
        ].payload == "first|one|a"
        assert (await session.info()).title == "first"

        first = (await session.messages())[0].id
        frames = await collect_frames(session.stream("b", history=INITIAL_HISTORY, rewind_to=first))
        assert frames[0].payload == "b"


async def test_a_decision_under_its_own_turn_id_still_runs_once():
    turns = []

    async def ask(turn):
        turns.append(turn.id)
        if not turn.decision:
            await turn.end_step([call := ToolCall("c", "pay")])
            await turn.interrupt(call)

    async with trioflux.open_runtime(ask) as runtime:
        session = await runtime.create_session()
        id = (await collect_frames(session.stream("go", turn_id="ask")))[-1].payload["interrupt_id"]
        frames = await collect_frames(session.resume(id, "approve", turn_id="mine"))
        assert await collect_frames(session.resume(id, "approve", turn_id="mine")) == frames
        for other in ("another", None):
            with pytest.raises(Conflict):
                await collect_frames(session.resume(id, "approve", turn_id=other))
        assert turns == ["ask", "mine"]


async def test_payloads_are_found_whatever_they_hold():
    frame_lookalike = 'data: {"type":"done","event_id":"1","payload":{}}\r\n\n\u2028'
    values = [("content", frame_lookalike), ("custom", {"data: ": {"type": "x", "payload": {}}})]
    chunk = Chunk.encode(9, [(kind, encode_json(value)) for kind, value in values])
    again = Chunk.encode(9, [(kind.decode(), payload) for kind, payload in chunk.split_payloads()])
    assert again == chunk
    without_id = Chunk.encode_without_id(3, Ending.done("stopped"))
    assert without_id.split_payloads() == [
        (b"done", encode_json(without_id.decode_frames()[0].payload))
    ]
    assert without_id.decode_frames()[0].payload.keys() == {"reason", "usage"}


async def test_sampling_reaches_the_agent():
    async def agent(turn):
        await turn.emit_custom(dict(turn.sampling))

    async with trioflux.open_runtime(agent) as runtime:
        assert (await collect_frames(runtime.one_shot("a", sampling={"seed": 1})))[0].payload == {
            "seed": 1
        }
        assert (await collect_frames(runtime.one_shot("a")))[0].payload == {}


async def test_a_session_knows_whether_its_turn_ended_unread(autojump_clock):
    async def slow(turn):
        await trio.sleep(1)

    async with trioflux.open_runtime(slow) as runtime:
        session = await runtime.create_session()
        async with session.stream("a"):
            assert not await session.ended_unread()
        await trio.sleep(2)
        assert await session.ended_unread()
        await collect_frames(session.stream("b"))
        assert not await session.ended_unread()
