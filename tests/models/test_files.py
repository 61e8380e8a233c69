"""Uploaded files reach a model with no `attachments` function."""

import json
from base64 import b64decode

import pytest

from support.turns import open_test_session, send_message
from support.upstream import HttpResponse
from trioflux import ModelAgent, open_runtime
from trioflux.models import Document, Image
from trioflux.testing import ScriptedModel

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
CSV = "name;city\r\nRené;Zürich\r\n"


async def get_attachment(data, name, media_type):
    model = ScriptedModel("ok")
    async with open_runtime(ModelAgent(model)) as runtime:
        file = await runtime.files.upload(data, name=name, media_type=media_type)
        await send_message(await runtime.create_session(), "hi", file.id)
    return model.prompts[0].attachments[file.id]


@pytest.mark.parametrize("media_type", ["application/pdf", "application/octet-stream"])
async def test_a_pdf_is_a_document(media_type):
    expected = Document(b"%PDF-1.7", "application/pdf", "a.PDF")
    assert await get_attachment(b"%PDF-1.7", "a.PDF", media_type) == expected


async def test_an_image_of_25_megabytes_is_encoded_whole():
    data = PNG * 95_000
    image = await get_attachment(data, "a.png", "image/png")
    assert isinstance(image, Image)
    assert b64decode(image.url.removeprefix("data:image/png;base64,"), validate=True) == data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_text_is_decoded(encoding):
    text = await get_attachment(CSV.encode(encoding), "a.csv", "application/vnd.ms-excel")
    assert "'a.csv'" in text and f"\n{CSV}\n" in text


@pytest.mark.parametrize("media_type", ["application/zip", "audio/mpeg", "image/heic"])
async def test_another_format_is_a_note(media_type):
    assert "cannot read" in await get_attachment(PNG * 8, "a", media_type)


@pytest.mark.parametrize(
    "rejection",
    [
        HttpResponse(400, "image input is not supported"),
        HttpResponse(400, "unknown variant, expected text"),
        HttpResponse(413, b"<html>Too large</html>"),
    ],
)
async def test_a_file_that_the_model_rejects_becomes_a_note(rejection):
    def reply(request):
        return rejection if "image/gif" in json.dumps(request.json) else "ok"

    async with open_test_session(reply) as harness:
        file_ids = [
            (await harness.runtime.files.upload(PNG, name="a", media_type=media_type)).id
            for media_type in ("image/gif", "image/png")
        ]
        first = await harness.send_message("hi", *file_ids)
        request_count = len(harness.upstream.requests)
        second = await harness.send_message()
    assert (first.text, second.text) == ("ok", "ok")
    assert len(harness.upstream.requests) == request_count + 1
    content = json.dumps(harness.last_prompt_messages[0])
    assert "cannot read" in content and "image/png" in content


async def test_a_deleted_file_becomes_a_note():
    async with open_test_session("ok") as harness:
        file = await harness.runtime.files.upload(b"text", name="a", media_type="text/plain")
        await harness.send_message("hi", file.id)
        await harness.runtime.files.delete(file.id)
        assert (await harness.send_message()).text == "ok"
    assert "no longer available" in harness.last_prompt_messages[0]["content"]
