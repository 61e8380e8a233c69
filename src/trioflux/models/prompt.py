"""The input and the result of a model call."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import attrs

from trioflux.core.messages import Message, ToolCall

Finish = Literal["complete", "length", "paused"]
# A fragment of streamed output: `(is_reasoning, text)`.
Delta = tuple[bool, str]

_BASE64_CHUNK_BYTES = 3 * 2**16  # a multiple of 3 needs no padding


def _encode_base64(data: bytes) -> str:
    # In chunks, so that a worker thread releases the GIL while it encodes a large file.
    starts = range(0, len(data), _BASE64_CHUNK_BYTES)
    return "".join(
        b64encode(data[start : start + _BASE64_CHUNK_BYTES]).decode() for start in starts
    )


@attrs.frozen
class ToolSpec:
    """The description of a tool for a model. `parameters` is an object's JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any] = attrs.field(hash=False)


@attrs.frozen
class Image:
    """An image attachment. `url` is a `data:` URL, or a URL that the provider can fetch."""

    url: str = attrs.field(repr=False)

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> Self:
        """Return an image with the content `data` and a `media_type` such as `image/png`."""
        return cls(f"data:{media_type};base64,{_encode_base64(data)}")


@attrs.frozen
class Document:
    """A document attachment, such as a PDF, with its `media_type` and its file `name`."""

    data: bytes = attrs.field(repr=False)
    media_type: str
    name: str
    base64: str = attrs.field(init=False, repr=False, eq=False)

    @base64.default
    def _encode_data(self) -> str:
        return _encode_base64(self.data)


Attachment = str | Image | Document


@attrs.frozen
class CutReply:
    """The `text` and `reasoning` of a reply that was cut off, which the reader already has.

    In `Prompt.messages`, those from index `message_count` ask the model to continue it.
    """

    text: str
    reasoning: str
    message_count: int


@attrs.frozen
class Prompt:
    """The input of one model call.

    Attributes:
        messages: The conversation, oldest first.
        system: The system prompt, or None.
        tools: The tools that the model may call.
        attachments: The content of each attachment id in `messages`.
        sampling: The caller's sampling parameters, such as `temperature`.
        output_schema: The JSON Schema that the reply's text must match, or None.
        cut_reply: The reply that this call continues, or None.
    """

    messages: Sequence[Message]
    system: str | None = None
    tools: Sequence[ToolSpec] = ()
    attachments: Mapping[str, Attachment] = attrs.Factory(dict)
    sampling: Mapping[str, Any] = attrs.Factory(dict)
    output_schema: dict[str, Any] | None = None
    cut_reply: CutReply | None = None


@attrs.frozen
class Reply:
    """The result of one model call.

    Attributes:
        text: The text, without reasoning.
        calls: The tool calls, which have not been run.
        finish: `complete`, `length` at the token limit, or `paused` if the provider expects another
            call to continue.
        provider_state: JSON to store with the message and send back, such as signatures.
        output: The validated instance of `output_type`, if that was given and there are no `calls`.
    """

    text: str
    calls: tuple[ToolCall, ...] = ()
    finish: Finish = "complete"
    provider_state: dict[str, Any] | None = None
    output: Any = None
