"""A reply that a crash or a provider cuts off is continued as one message."""

import pytest
import trio

from support.crashes import crash_and_restart
from support.observation import collect_frames, get_terminal_reason
from support.turns import open_test_session, run_single_turn, send_message
from support.upstream import Disconnect, HttpResponse, open_model_server
from trioflux import Message, ModelAgent, open_runtime, resumable
from trioflux.core.errors import ConfigError
from trioflux.models import AnthropicModel, FallbackModel, Model, OpenAIModel, Reply
from trioflux.models.scripted import generate_word_steps
from trioflux.testing import Call, Fail, Pause, ScriptedModel, Think

START = "The quick brown fox jumps over the la"


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("trioflux.models.continuation.get_backoff_seconds", lambda *_: 0)


def join_frames(frames, frame_type="content"):
    return "".join(frame.payload for frame in frames if frame.type == frame_type)


@pytest.mark.parametrize("api", [OpenAIModel, AnthropicModel])
@pytest.mark.parametrize("repeated", ["", START, START[-20:]])
async def test_a_broken_stream_is_continued(api, repeated, no_backoff):
    replies = [START, Disconnect()], [Think("hm"), repeated + "zy", " dog."], "ok"
    async with open_test_session(*replies, api=api) as harness:
        result = await harness.send_message()
        continuation = harness.last_prompt_messages
        await harness.send_message("next")
    assert [message.content for message in result.messages] == ["hi", START + "zy dog."]
    assert (result.text, result.reason) == (START + "zy dog.", "complete")
    assert [message["role"] for message in continuation] == ["user", "assistant", "user"]
    assert START in str(continuation[1]) and "cut off" in str(continuation[2])
    assert START + "zy dog." in str(harness.last_prompt_messages[1])
    assert "cut off" not in str(harness.last_prompt_messages)
    usage = result.ending.payload["usage"]
    assert (usage["input_tokens"], usage["complete"]) == (10 if api is OpenAIModel else 20, False)


async def test_continuation_is_limited_by_max_retries(no_backoff):
    async with open_test_session(["a", Disconnect()], model={"max_retries": 2}) as harness:
        result = await harness.send_message()
    assert (result.text, result.reason) == ("aaa", "upstream_error")


@pytest.mark.parametrize(
    ("primary_reply", "expected_text", "is_complete"),
    [(HttpResponse(503), "zy dog.", True), ([START, Disconnect()], START + "zy dog.", False)],
)
async def test_fallback_model_continues_with_the_next_model(
    primary_reply, expected_text, is_complete
):
    async with open_model_server(primary_reply, "zy dog.") as upstream:
        models = [OpenAIModel(name, base_url=upstream.url, max_retries=0) for name in "ab"]
        result = await run_single_turn(ModelAgent(FallbackModel(*models)))
    assert [request.json["model"] for request in upstream.requests] == ["a", "b"]
    assert result.text == result.messages[-1].content == expected_text
    assert result.ending.payload["usage"]["complete"] is is_complete


async def test_fallback_model_does_not_resend_refused_content():
    secondary = ScriptedModel("ok")
    async with open_model_server(HttpResponse(400, "flagged by moderation")) as upstream:
        model = FallbackModel(OpenAIModel("a", base_url=upstream.url), secondary)
        result = await run_single_turn(ModelAgent(model))
    assert (result.reason, secondary.prompts) == ("upstream_error", [])


async def test_a_later_models_overflow_does_not_omit_the_message_for_the_first():
    primary = ScriptedModel(Fail("temporarily down"), "ok")
    async with open_model_server(HttpResponse(413)) as upstream:
        model = FallbackModel(primary, OpenAIModel("small", base_url=upstream.url))
        async with open_runtime(ModelAgent(model)) as runtime:
            session = await runtime.create_session()
            assert (await send_message(session, "x" * 2000)).reason == "upstream_error"
            await send_message(session, "again")
    assert [message.content for message in primary.prompts[1].messages] == ["x" * 2000, "again"]


async def test_fallback_model_reports_the_last_error():
    model = FallbackModel(ScriptedModel(Fail("first")), ScriptedModel(Fail("second")))
    assert (await run_single_turn(ModelAgent(model))).ending.payload["message"] == "second"
    with pytest.raises(ConfigError, match="one or more Model"):
        FallbackModel("name")


@pytest.mark.parametrize("seconds", [0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5])
@pytest.mark.parametrize("is_new_model", [False, True])
async def test_scripted_model_gives_the_same_turn_after_a_crash(
    seconds, is_new_model, autojump_clock
):
    answer = "again and again and again and again"

    def create_model():
        first = [Think("a"), Pause(1), Think("b"), "One", Pause(1), " moment.", Call("f")]
        return ScriptedModel(first, generate_word_steps(answer, seconds=1))

    shared_model = create_model()

    @resumable
    async def agent(turn):
        model = create_model() if is_new_model else shared_model
        while (reply := await model.stream(turn)).calls:
            await turn.end_step(reply.calls)
            for call in turn.open_calls:
                await turn.add_result(call, "ran")
        turn.state["text"] = reply.text

    async with crash_and_restart(agent, seconds) as session:
        frames = await collect_frames(session.attach(0))
        contents = [message.content for message in await session.messages()]
        assert await session.get_state() == {"text": answer}
    assert (get_terminal_reason(frames), join_frames(frames, "reasoning")) == ("complete", "ab")
    assert contents == ["go", "One moment.", "ran", answer]
    assert join_frames(frames) == "One moment." + answer


class RestartingModel(Model):
    """Ignores the request to continue, and repeats its whole reply."""

    def __init__(self):
        super().__init__("restarting")
        self.call_count = 0

    async def generate(self, turn, prompt, output):
        self.call_count += 1
        await output.emit_source("https://example.com/", "Example")
        for text in (START, "zy dog."):
            output.began = True
            await output.emit([(False, text)])
            await trio.sleep(1)
        output.usage.input_tokens, output.usage.complete = 7, True
        return Reply(START + "zy dog.")


@pytest.mark.parametrize("uses_callback", [False, True])
@pytest.mark.parametrize(("seconds", "expected_call_count"), [(0.5, 2), (2.5, 1)])
async def test_a_cut_call_continues_and_a_finished_call_is_reused(
    uses_callback, seconds, expected_call_count, autojump_clock
):
    model = RestartingModel()

    @resumable
    async def agent(turn):
        on_text = (lambda text: turn.emit(text.upper())) if uses_callback else None
        reply = await model.stream(turn, [Message("user", "question")], on_text=on_text)
        await trio.sleep(1)
        turn.state["text"] = reply.text

    async with crash_and_restart(agent, seconds) as session:
        frames = await collect_frames(session.attach(0))
        assert await session.get_state() == {"text": START + "zy dog."}
    assert join_frames(frames) == (str.upper if uses_callback else str)(START + "zy dog.")
    assert [frame.type for frame in frames].count("source") == 1
    assert model.call_count == expected_call_count
    usage = frames[-1].payload["usage"]
    assert usage["input_tokens"] == 7
    assert not (usage["complete"] and expected_call_count == 2)
