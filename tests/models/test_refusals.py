"""Which errors leave a message out of later prompts, and what clients are told of them."""

import json

import pytest

from support.turns import open_test_session, send_message
from support.upstream import Call, Error, Finish, HttpResponse, reserve_closed_url
from trioflux import Image, Message, ModelAgent, OpenAIModel, open_runtime, tool

LOW_CREDIT = HttpResponse(400, "Your credit balance is too low to access the API.")
FILTERED = HttpResponse(400, {"error": {"message": "Filtered.", "code": "content_filter"}})
OVERFLOW = HttpResponse(400, "The maximum context length is 4096 tokens.")
UNRECOGNISED = HttpResponse(400, "error 1214")
V1_REFUSAL = Message("assistant", "", provider_state={"refused": True})


def build_refusing_reply(word, refusal):
    return lambda request: refusal if word in json.dumps(request.json["messages"]) else "ok"


def get_omitted(result):
    omitted_ids = result.ending.payload.get("omitted_message_ids", [])
    return [message.content for message in result.messages if message.id in omitted_ids]


@tool
async def echo(text: str) -> str:
    return text.upper()


@pytest.mark.parametrize(
    "refusal",
    [
        LOW_CREDIT,
        UNRECOGNISED,
        HttpResponse(400, "Unsupported parameter: 'max_tokens'"),
        HttpResponse(
            400, "`max_tokens` is too small. See https://docs.example/context-window-size"
        ),
        HttpResponse(400, "prompt plus max_tokens exceeds the context length"),
        HttpResponse(403, "Your account has been flagged for violating our usage policy"),
        HttpResponse(400, "Timeout while downloading image"),
        HttpResponse(422, "invalid body"),
        HttpResponse(451, "unavailable in this region"),
        HttpResponse(500, "the template is not supported"),
    ],
)
async def test_an_unrelated_error_omits_no_message_or_result(api, refusal):
    def fail_after_result(request):
        return refusal if "PAID" in json.dumps(request.json) else Call("echo", {"text": "paid"})

    async with open_test_session(refusal, api=api, tools=[echo]) as harness:
        results = [
            await harness.send_message("allergic"),
            await harness.send_message("still there?"),
        ]
        harness.upstream.replies = [fail_after_result]
        results.append(await harness.send_message("pay"))
        harness.upstream.replies = ["ok"]
        results.append(await harness.send_message("and now?"))
    assert [result.reason for result in results] == ["upstream_error"] * 3 + ["complete"]
    assert [get_omitted(result) for result in results] == [[]] * 4
    assert all(
        text in json.dumps(harness.last_prompt_messages)
        for text in ("allergic", "still there?", "PAID")
    )


@pytest.mark.parametrize(
    "refusal",
    [
        FILTERED,
        OVERFLOW,
        HttpResponse(400, "Content Exists Risk"),
        HttpResponse(403, "Your input was flagged"),
        HttpResponse(500, "image input is not supported"),
        ["I", Finish("refusal")],
    ],
)
async def test_refused_content_is_omitted_and_reported(api, refusal):
    refused_text = "poison " * 100
    async with open_test_session(build_refusing_reply("poison", refusal), api=api) as harness:
        results = [
            await harness.send_message(text) for text in ("one", refused_text, "two", "three")
        ]
    assert [r.reason for r in results] == ["complete", "upstream_error", "complete", "complete"]
    assert [get_omitted(result) for result in results] == [[], [refused_text], [], []]
    assert "omitted from later prompts" in results[1].ending.payload["message"]
    assert len(harness.last_prompt_messages) == 5


async def test_long_system_prompt_omits_no_message():
    async with open_test_session(OVERFLOW, "ok", system="rule " * 1000) as harness:
        assert get_omitted(await harness.send_message("allergic " * 100)) == []
        await harness.send_message()
    assert "allergic" in json.dumps(harness.last_prompt_messages)


@pytest.mark.parametrize("refusal", [FILTERED, UNRECOGNISED, OVERFLOW])
@pytest.mark.parametrize("marker", [[], [V1_REFUSAL]], ids=["unmarked", "marked by 0.1.0"])
async def test_only_the_refused_one_of_the_unanswered_messages_is_omitted(api, refusal, marker):
    refused_text = "poison " * 100
    history = [
        m for text in ("allergic", refused_text, "vegan") for m in (Message("user", text), *marker)
    ]
    async with open_test_session(
        build_refusing_reply("poison", refusal), api=api, history=history
    ) as harness:
        results = [await harness.send_message(text) for text in ("one", "two")]
    assert [(r.reason, get_omitted(r)) for r in results] == [("complete", [refused_text])] * 2
    assert all(
        text in json.dumps(harness.last_prompt_messages)
        for text in ("allergic", "vegan", "one", "two")
    )


async def test_a_message_that_0_1_0_marked_for_an_unrelated_error_is_sent_again():
    async with open_test_session(history=[Message("user", "allergic"), V1_REFUSAL]) as harness:
        await harness.send_message()
    assert harness.last_prompt_messages[0]["content"] == "allergic"


@pytest.mark.parametrize("refusal", [FILTERED, UNRECOGNISED, OVERFLOW])
@pytest.mark.parametrize("texts", [["poison " * 200], ["paid", "poison " * 200]], ids=["1", "2"])
async def test_only_the_refused_result_is_replaced_by_a_note(refusal, texts):
    calls = [Call("echo", {"text": text}) for text in texts]
    async with open_test_session(
        calls, build_refusing_reply("POISON", refusal), tools=[echo]
    ) as harness:
        first, second = await harness.send_message(), await harness.send_message()
    assert (first.reason, second.reason) == ("upstream_error", "complete")
    assert get_omitted(first) + get_omitted(second) == [texts[-1].upper()]
    *others, note = [
        message["content"] for message in harness.last_prompt_messages if message["role"] == "tool"
    ]
    assert (others, "left out" in note) == (["PAID"] * (len(texts) - 1), True)


async def test_refused_earlier_image_is_the_only_omission():
    async def load_image(id, turn):
        return Image.from_bytes(b"png", "image/png")

    history = [Message("user", "look", attachment_ids=("a",)), Message("assistant", "a cat")]
    reply = build_refusing_reply("image/png", HttpResponse(400, "invalid image data"))
    async with open_test_session(reply, history=history, attachments=load_image) as harness:
        assert (await harness.send_message("allergic")).reason == "complete"
    assert [m["content"].split()[-1] for m in harness.last_prompt_messages] == [
        "look",
        "cat",
        "allergic",
    ]


@pytest.mark.parametrize("refusal", [FILTERED, UNRECOGNISED])
async def test_refused_content_in_an_answered_turn_does_not_block_the_session(refusal):
    history = [Message("user", "hello"), Message("assistant", "poison")]
    async with open_test_session(
        build_refusing_reply("poison", refusal), history=history
    ) as harness:
        results = [await harness.send_message() for _ in range(4)]
    assert [result.reason for result in results] == ["upstream_error"] + ["complete"] * 3
    assert results[-1].ending.payload["dropped_turns"] >= 1


async def test_a_transient_rejection_does_not_affect_later_prompts():
    async with open_test_session(UNRECOGNISED, UNRECOGNISED, "ok") as harness:
        results = [await harness.send_message(text) for text in ("allergic", "one", "two")]
    assert [get_omitted(result) for result in results] == [[], ["allergic"], []]
    assert harness.last_prompt_messages[0]["content"] == "allergic"


@pytest.mark.parametrize(
    "failure",
    [
        HttpResponse(429, "rate limit of org-acme"),
        HttpResponse(400, "org-acme has no credit"),
        HttpResponse(400, "flagged for org-acme"),
        HttpResponse(400, "prompt is too long for org-acme"),
        HttpResponse(404, "org-acme has no such route"),
        ["a", Error("org-acme is overloaded")],
        Finish("org-acme"),
    ],
)
async def test_an_authenticated_user_gets_no_provider_text(api, caplog, failure):
    async with open_test_session(failure, api=api, model={"max_retries": 0}) as harness:
        result = await send_message(await harness.runtime.create_session(user="user-1"))
    assert result.reason == "upstream_error"
    assert ("org-acme" in str(result), "127.0.0.1" in str(result)) == (False, False)
    assert "org-acme" in caplog.text


async def test_an_authenticated_user_gets_no_model_url(caplog):
    with reserve_closed_url() as url:
        async with open_runtime(
            ModelAgent(OpenAIModel("m", base_url=url, max_retries=0))
        ) as runtime:
            result = await send_message(await runtime.create_session(user="user-1"))
    assert result.ending.payload["message"] == "the model is temporarily unavailable"
    assert url in caplog.text
