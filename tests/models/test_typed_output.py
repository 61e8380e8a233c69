"""`Model.stream` with `output_type`."""

import pydantic
import pytest

from support.crashes import crash_and_restart
from support.observation import collect_frames, get_payloads
from support.turns import run_single_turn
from trioflux import resumable
from trioflux.testing import Call, Pause, ScriptedModel

VALID = '{"name": "Oslo", "population": 700000}'


class City(pydantic.BaseModel):
    name: str
    population: int


async def run_typed_call(*scripts):
    model, replies = ScriptedModel(*scripts), []

    async def agent(turn):
        replies.append(await model.stream(turn, output_type=City))

    return await run_single_turn(agent), replies, model.prompts


@pytest.mark.parametrize("text", [VALID, f"```json\n{VALID}\n```\n"])
async def test_a_valid_reply_has_an_output(text):
    result, [reply], [prompt] = await run_typed_call(text)
    assert (reply.output, result.text) == (City(name="Oslo", population=700000), text)
    assert prompt.output_schema == City.model_json_schema()


async def test_an_invalid_reply_is_retried_and_never_shown():
    result, [reply], prompts = await run_typed_call('{"name": "Oslo"}', VALID)
    assert (reply.output.population, result.text) == (700000, VALID)
    assert [message.content for message in result.messages] == ["hi", VALID]
    assert "population: Field required" in prompts[1].messages[-1].content


async def test_a_second_invalid_reply_ends_the_turn():
    result, _, prompts = await run_typed_call("no", "{}", VALID)
    assert (result.reason, result.text, len(prompts)) == ("upstream_error", "", 2)
    assert "not a valid City" in result.ending.payload["message"]


async def test_a_reply_with_calls_has_no_output():
    _, [reply], _ = await run_typed_call(Call("search"))
    assert (reply.output, reply.calls[0].name) == (None, "search")


@pytest.mark.parametrize("seconds", [0.5, 1.5])
async def test_the_output_survives_a_crash(seconds, autojump_clock):
    model = ScriptedModel([VALID[:9], Pause(1), VALID[9:]])

    @resumable
    async def agent(turn):
        reply = await model.stream(turn, output_type=City)
        await ScriptedModel(Pause(1)).stream(turn, quiet=True)
        await turn.emit(reply.output.name)

    async with crash_and_restart(agent, seconds) as session:
        assert get_payloads(await collect_frames(session.attach(0))) == [VALID, "Oslo"]
