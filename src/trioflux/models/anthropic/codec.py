"""The request encoder and stream decoder for Anthropic's Messages API."""

from hashlib import sha256
from typing import Any

import attrs
import msgspec
from msgspec import Struct

from trioflux.core.encoding import encode_json
from trioflux.core.limits import Limits
from trioflux.core.messages import Message, ToolCall, Usage
from trioflux.core.sse import Event
from trioflux.models.decoding import (
    OBJECT_OVERHEAD_BYTES,
    Decoder,
    ProviderErrorEvent,
    StreamDecodeError,
    parse_tool_call,
    sanitize_name,
)
from trioflux.models.error_classification import ErrorClassifier
from trioflux.models.prompt import Delta, Document, Finish, Image, Prompt, Reply, ToolSpec
from trioflux.models.wire.content import is_blank
from trioflux.models.wire.schemas import normalize_schema
from trioflux.models.wire.usage import get_token_count

Json = dict[str, Any]

_SIGNED_BLOCK_TYPES = ("thinking", "redacted_thinking")


def hash_prompt_prefix(prompt: Prompt) -> str:
    """Return a hash of the system prompt, the tools and the first message's id in `prompt`.

    A thinking block's signature covers all three, and is rejected if any of them changes.
    """
    first_ids = [message.id for message in prompt.messages[:1]]
    parts = [prompt.system, first_ids, [encode_tool(tool) for tool in prompt.tools]]
    return sha256(encode_json(parts)).hexdigest()[:16]


def encode_messages(prompt: Prompt, model: str) -> list[Json]:
    """Return the request's `messages` for `prompt`, with the provider state that `model` stored."""
    encoded: list[Json] = []
    prefix = hash_prompt_prefix(prompt)
    for message in prompt.messages:
        if message.role == "assistant":
            role, blocks = "assistant", _encode_assistant_message(message, model, prefix)
        elif message.role == "tool":
            role, blocks = "user", [_encode_result(message)]
        else:
            role, blocks = "user", _encode_user_message(message, prompt)
        if encoded and encoded[-1]["role"] == role:
            encoded[-1]["content"] += blocks
        elif blocks:
            encoded.append({"role": role, "content": blocks})
    return encoded


def remove_thinking_blocks(encoded: list[Json]) -> list[Json]:
    """Return the `encoded` messages without signed blocks, dropping any that become empty."""
    return [
        message | {"content": blocks}
        for message in encoded
        if (
            blocks := [
                block for block in message["content"] if block["type"] not in _SIGNED_BLOCK_TYPES
            ]
        )
    ]


def encode_tool(tool: ToolSpec) -> Json:
    """Return `tool` as an entry of the request's `tools`."""
    schema = normalize_schema(tool.parameters)
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _encode_text(text: str) -> list[Json]:
    return [] if is_blank(text) else [{"type": "text", "text": text}]


def _encode_user_message(message: Message, prompt: Prompt) -> list[Json]:
    blocks = []
    for id in message.attachment_ids:
        part = prompt.attachments[id]
        if isinstance(part, str):
            blocks += _encode_text(part)
        else:
            blocks.append(
                _encode_image(part) if isinstance(part, Image) else _encode_document(part)
            )
    return blocks + _encode_text(message.content) or _encode_text("(An empty message.)")


def _encode_image(image: Image) -> Json:
    if not image.url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": image.url}}
    media_type, _, data = image.url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _encode_document(document: Document) -> Json:
    data = document.base64
    source = {"type": "base64", "media_type": document.media_type, "data": data}
    return {"type": "document", "source": source, "title": document.name[:500] or None}


def _encode_result(message: Message) -> Json:
    return {
        "type": "tool_result",
        "tool_use_id": sanitize_name(message.tool_call_id or ""),
        "content": message.content or "(No output.)",
        "is_error": message.is_error,
    }


def _encode_call(call: ToolCall) -> Json:
    id, name = sanitize_name(call.id), sanitize_name(call.name)
    return {"type": "tool_use", "id": id, "name": name, "input": call.arguments}


def _encode_assistant_message(message: Message, model: str, prefix: str) -> list[Json]:
    calls = map(_encode_call, message.tool_calls)
    state = message.provider_state
    if not state or state.get("model") != model or "blocks" not in state:
        return [*_encode_text(message.content), *calls]
    blocks: list[Json] = []
    for block in state["blocks"]:
        if block["type"] == "tool_use":  # only the calls in `message.tool_calls` have results
            blocks += [block | call] if (call := next(calls, None)) else []
        elif block["type"] not in _SIGNED_BLOCK_TYPES or state.get("prefix") == prefix:
            blocks.append(block)
    return [*blocks, *calls]


class _WireDelta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    citation: Json | None = None
    stop_reason: str | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: Any = None


class _MessageStart(Struct, gc=False):
    usage: _Usage | None = None
    content: list[Json] | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _WireDelta | None = None
    content_block: Json | None = None
    message: _MessageStart | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_INPUT_TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_KNOWN_EVENT_TYPES = {
    *("message_start", "message_delta", "message_stop"),
    *("content_block_start", "content_block_delta", "content_block_stop"),
}


@attrs.define
class _Block:
    fields: Json
    # The block's text, thinking or input JSON.
    streamed: bytearray = attrs.Factory(bytearray)
    signature: bytearray = attrs.Factory(bytearray)
    citations: list[Json] = attrs.Factory(list)


class AnthropicDecoder(Decoder):
    """Decodes one stream of the Messages API."""

    def __init__(self, usage: Usage, limits: Limits, classifier: ErrorClassifier) -> None:
        super().__init__(usage, limits, classifier)
        self._blocks: list[_Block] = []
        self._blocks_by_index: dict[int, _Block] = {}
        self._input_token_counts: dict[str, int] = {}

    def _decode_events(self, events: list[Event], deltas: list[Delta]) -> None:
        for sse_event in events:
            if sse_event.type == "error":
                raise ProviderErrorEvent(sse_event.data)
            if sse_event.type != "message" and sse_event.type not in _KNOWN_EVENT_TYPES:
                continue
            if sse_event.data in (b"", b"[DONE]"):  # gateways add these
                continue
            try:
                event = _decode_event(sse_event.data)
            except msgspec.DecodeError:
                event = self._decode_masked(_decode_event, sse_event.data)
            kind = event.type or sse_event.type
            if event.error or kind == "error":
                raise ProviderErrorEvent(sse_event.data)
            if kind not in _KNOWN_EVENT_TYPES:
                continue
            self.event_count += 1
            if kind == "content_block_delta" and event.delta:
                if (block := self._blocks_by_index.get(event.index)) is None:
                    raise StreamDecodeError("a delta precedes its content_block_start")
                self._read_delta(block, event.delta, deltas)
            elif kind == "content_block_start" and event.content_block:
                self._start_block(event.index, event.content_block, deltas)
            elif kind == "message_start" and event.message:
                # Its `output_tokens` is a placeholder, so only the input is counted.
                self._update_input_tokens(event.message.usage)
                for index, fields in enumerate(event.message.content or ()):
                    self._start_block(index, fields, deltas)
            elif kind == "message_delta":
                self._update_input_tokens(event.usage)
                if event.usage and event.usage.output_tokens is not None:
                    self._usage.output_tokens = event.usage.output_tokens
                    details = event.usage.output_tokens_details
                    self._usage.reasoning_tokens = get_token_count(details, "thinking_tokens")
                if event.delta and event.delta.stop_reason:
                    self.finish_reason = event.delta.stop_reason
            elif kind == "message_stop":
                self.is_finished = True
                return

    def _start_block(self, index: int, fields: Json, deltas: list[Delta]) -> None:
        self._count_buffered_bytes(OBJECT_OVERHEAD_BYTES + len(encode_json(fields)))
        required_fields = ("type", "id", "name") if fields.get("type") == "tool_use" else ("type",)
        if not all(isinstance(fields.get(name), str) for name in required_fields):
            raise StreamDecodeError(f"a content block lacks one of: {', '.join(required_fields)}")
        if fields["type"] == "tool_use":
            self._count_tool_call()
        self._blocks.append(block := _Block(fields))
        self._blocks_by_index[index] = block
        if (kind := fields["type"]) in ("text", "thinking"):
            self._read_delta(block, msgspec.convert({kind: fields.get(kind)}, _WireDelta), deltas)

    def _read_delta(self, block: _Block, delta: _WireDelta, deltas: list[Delta]) -> None:
        if delta.text:
            block.streamed += (encoded := delta.text.encode())
            self._text += encoded
            deltas.append((False, delta.text))
        elif delta.thinking:
            block.streamed += delta.thinking.encode()
            deltas.append((True, delta.thinking))
        elif delta.partial_json:
            self._count_buffered_bytes(len(delta.partial_json))
            block.streamed += delta.partial_json.encode()
        if delta.signature:
            self._count_buffered_bytes(len(delta.signature))
            block.signature += delta.signature.encode()
        if delta.citation:
            self._count_buffered_bytes(OBJECT_OVERHEAD_BYTES + len(encode_json(delta.citation)))
            block.citations.append(delta.citation)
            self._add_source(delta.citation)

    def _update_input_tokens(self, usage: _Usage | None) -> None:
        for name in _INPUT_TOKEN_FIELDS:
            if (count := getattr(usage, name, None)) is not None:
                self._input_token_counts[name] = count
                self._usage.input_tokens = sum(self._input_token_counts.values())
        self._usage.cached_input_tokens = self._input_token_counts.get("cache_read_input_tokens")

    def _build_reply(self, text: str, finish: Finish) -> Reply:
        calls, stored_blocks = [], []
        for block in self._blocks:
            fields, content = block.fields, block.streamed.decode()
            kind = fields["type"]
            if block.signature:
                fields["signature"] = f"{fields.get('signature') or ''}{block.signature.decode()}"
            if block.citations:
                initial = fields.get("citations")
                fields["citations"] = (
                    initial if isinstance(initial, list) else []
                ) + block.citations
            if kind in ("text", "thinking"):
                fields[kind] = content
                # The API rejects blank text, and thinking that has no signature.
                if not (content.strip() if kind == "text" else fields.get("signature")):
                    continue
            elif kind == "tool_use" or "input" in fields:
                if not content and fields.get("input"):
                    content = encode_json(fields["input"]).decode()
                is_truncated = finish == "length" and block is self._blocks[-1]
                call = parse_tool_call(
                    fields.get("id", ""), fields.get("name", ""), content, is_truncated=is_truncated
                )
                fields["input"] = call.arguments
                if kind == "tool_use":  # the provider runs the other types itself
                    calls.append(call)
            stored_blocks.append(fields)
        is_plain = all(fields["type"] in ("text", "tool_use") for fields in stored_blocks)
        return Reply(text, tuple(calls), finish, None if is_plain else {"blocks": stored_blocks})
