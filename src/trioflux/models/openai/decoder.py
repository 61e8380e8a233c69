"""The stream decoder for OpenAI's chat completions and its variants."""

import re
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from trioflux.core.encoding import encode_json
from trioflux.core.limits import Limits
from trioflux.core.messages import Usage
from trioflux.core.sse import Event
from trioflux.models.decoding import (
    KEEP_ALIVE_EVENT_TYPES,
    Decoder,
    ProviderErrorEvent,
    StreamDecodeError,
    parse_tool_call,
)
from trioflux.models.error_classification import ErrorClassifier
from trioflux.models.openai.call_assembly import CallAssembler, CallFragment
from trioflux.models.openai.signed_reasoning import ReasoningBlocks
from trioflux.models.openai.think_tags import ThinkTagSplitter
from trioflux.models.prompt import Delta, Finish, Reply
from trioflux.models.wire.usage import update_usage

Json = dict[str, Any]

_REASONING_PART_TYPE = re.compile("think|thought|reasoning|summary")
_MEDIA_PART_TYPE = re.compile("image|audio|video")
_TEXT_FIELDS = ("text", "thinking", "reasoning", "content", "summary", "refusal")


# Metadata has the type Any, so that an unexpected shape cannot fail a turn.
class _WireDelta(Struct, gc=False):
    content: str | list[Json | str] | Json | None = None
    reasoning_content: Any = UNSET
    reasoning: Any = None
    reasoning_text: Any = None
    thinking: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None
    reasoning_opaque: Any = None
    extra_content: Any = None
    annotations: Any = None
    refusal: str | None = None
    tool_calls: list[CallFragment] | None = None
    # Output with no frame type, which must cause an error.
    function_call: Json | None = None
    audio: Any = None
    images: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _WireDelta | None = None
    finish_reason: str | None = None
    error: Any = None
    usage: Any = None
    # The text fields of other APIs.
    message: Json | None = None
    text: str | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Any = None
    x_groq: Any = None
    error: Any = None
    # The fields of an error that is not wrapped in `error`.
    message: Any = None
    detail: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class OpenAIDecoder(Decoder):
    """Decodes one stream of the chat completions API."""

    def __init__(self, usage: Usage, limits: Limits, classifier: ErrorClassifier) -> None:
        super().__init__(usage, limits, classifier)
        self._assembler: CallAssembler | None = None
        self._splitter: ThinkTagSplitter | None = ThinkTagSplitter()
        self._signed_blocks: dict[str, ReasoningBlocks] = {}
        self._state: Json = {}
        self._has_reasoning_field = False

    def _decode_events(self, events: list[Event], deltas: list[Delta]) -> None:
        for event in events:
            if event.type != "message":
                if event.type == "error":
                    raise ProviderErrorEvent(event.data)
                if event.type in KEEP_ALIVE_EVENT_TYPES:
                    continue
            try:
                chunk = _decode_chunk(event.data)
            except msgspec.DecodeError:
                if (data := event.data.strip()) == b"[DONE]":
                    self.is_finished = True
                    return
                if not data:
                    continue
                chunk = self._decode_masked(_decode_chunk, event.data)
            if chunk.error:
                raise ProviderErrorEvent(event.data)
            if chunk.usage:
                update_usage(self._usage, chunk.usage)
            elif chunk.x_groq and isinstance(chunk.x_groq, dict):
                update_usage(self._usage, chunk.x_groq.get("usage"))
            if not chunk.choices:
                if isinstance(chunk.message, str) or chunk.detail:
                    raise ProviderErrorEvent(event.data)
                continue
            self.event_count += 1
            for choice in chunk.choices:
                if choice.error:
                    raise ProviderErrorEvent(encode_json(choice.error))
                if choice.finish_reason:
                    self.finish_reason = choice.finish_reason
                    if choice.usage and not chunk.usage:
                        update_usage(self._usage, choice.usage)
                if (delta := choice.delta) is None:
                    if choice.text or (choice.message and not self._text):
                        raise StreamDecodeError("a choice has its text outside `delta`")
                    continue
                if (
                    delta.reasoning_content is not UNSET
                    or delta.reasoning
                    or delta.reasoning_text
                    or delta.thinking
                    or delta.reasoning_details
                    or delta.thinking_blocks
                ):
                    self._read_reasoning(delta, deltas)
                if content := delta.content or delta.refusal:
                    if choice.index:
                        raise StreamDecodeError("it has more than one choice")
                    if self._splitter is None and isinstance(content, str):
                        self._text += content.encode()
                        deltas.append((False, content))
                    else:
                        self._read_content(content, deltas)
                if delta.tool_calls:
                    self._read_fragments(delta.tool_calls)
                if delta.reasoning_opaque or delta.extra_content or delta.annotations:
                    self._read_metadata(delta)
                if delta.function_call or delta.audio or delta.images:
                    _reject_unsupported_output(delta)

    def _read_reasoning(self, delta: _WireDelta, deltas: list[Delta]) -> None:
        if delta.reasoning_content is not UNSET:
            self._has_reasoning_field = True
            if delta.reasoning_content:
                self._state["reasoning_content"] = True
        # A server that uses several of these fields puts the same text in each.
        text = delta.reasoning_content or delta.reasoning or delta.reasoning_text or delta.thinking
        if not isinstance(text, str):
            text = _extract_text(text)
        if delta.reasoning_details:
            block_text = self._merge_signed_parts("reasoning_details", delta.reasoning_details)
            text = text or block_text
        if delta.thinking_blocks:
            block_text = self._merge_signed_parts("thinking_blocks", delta.thinking_blocks)
            text = text or block_text
        if text:
            deltas.append((True, text))

    def _merge_signed_parts(self, field: str, parts: Any) -> str:
        if field not in self._signed_blocks:
            self._signed_blocks[field] = ReasoningBlocks(self._count_buffered_bytes)
        return self._signed_blocks[field].merge_parts(_get_objects(parts))

    def _read_content(self, content: Any, deltas: list[Delta]) -> None:
        if isinstance(content, list):
            for part in content:
                self._read_content(part, deltas)
        elif isinstance(content, dict):
            kind = str(content.get("type") or "text")
            if _REASONING_PART_TYPE.search(kind) or content.get("thought") is True:
                deltas += [(True, text)] if (text := _extract_text(content)) else []
            elif _MEDIA_PART_TYPE.search(kind):
                raise StreamDecodeError(f"it has content of the unsupported type {kind!r}")
            elif kind in ("text", "output_text", "refusal"):
                self._read_content(_extract_text(content), deltas)
            else:  # metadata, such as a reference
                self._add_source(content)
        elif content and self._splitter:
            self._append_deltas(self._splitter.feed(content), deltas)
            if self._splitter.is_finished:
                self._splitter = None
        elif content:
            self._append_deltas([(False, content)], deltas)

    def _append_deltas(self, new_deltas: list[Delta], deltas: list[Delta]) -> None:
        for is_reasoning, text in new_deltas:
            if not is_reasoning:
                self._text += text.encode()
        deltas += new_deltas

    def _flush_text(self, deltas: list[Delta]) -> None:
        if self._splitter:
            self._append_deltas(self._splitter.flush(), deltas)

    def _read_fragments(self, fragments: list[CallFragment]) -> None:
        self._assembler = self._assembler or CallAssembler(self._count_tool_call)
        for fragment in fragments:
            self._count_buffered_bytes(len(encode_json(fragment)))
            self._assembler.add_fragment(fragment)

    def _read_metadata(self, delta: _WireDelta) -> None:
        if delta.reasoning_opaque:
            self._state["reasoning_opaque"] = delta.reasoning_opaque
        if b"signature" in encode_json(delta.extra_content):
            self._state["extra_content"] = delta.extra_content
        for annotation in _get_objects(delta.annotations):
            self._add_source(annotation.get("url_citation", annotation))

    def _build_reply(self, text: str, finish: Finish) -> Reply:
        partial_calls = self._assembler.calls if self._assembler else []
        calls = tuple(
            parse_tool_call(
                call.id,
                call.name,
                call.arguments.decode(),
                is_truncated=finish == "length" and call is partial_calls[-1],
            )
            for call in partial_calls
        )
        state = self._state
        if calls and self._has_reasoning_field:
            state["reasoning_content"] = True
        if any(call.extra for call in partial_calls):
            state["call_extras"] = [call.extra for call in partial_calls]
        for field, signed_blocks in self._signed_blocks.items():
            blocks = signed_blocks.build_blocks()
            if field == "thinking_blocks":  # the provider rejects thinking that has no signature
                blocks = [block for block in blocks if block.get("signature") or "data" in block]
            state |= {field: blocks} if blocks else {}
        # The helpers hold bound methods, which are reference cycles.
        self._assembler, self._signed_blocks = None, {}
        return Reply(text, calls, finish, state if state and (text or calls) else None)


def _get_objects(value: Any) -> list[Json]:
    values = value if isinstance(value, list) else [value]
    return [entry for entry in values if isinstance(entry, dict)]


def _extract_text(value: Any) -> str:
    """Return the text of a string, a content part, or a list of either."""
    if isinstance(value, list):
        return "".join(map(_extract_text, value))
    if isinstance(value, dict):
        return _extract_text(next(filter(None, map(value.get, _TEXT_FIELDS)), None))
    return value if isinstance(value, str) else ""


def _reject_unsupported_output(delta: _WireDelta) -> None:
    if delta.audio or delta.images:
        raise StreamDecodeError("it contains audio or images")
    if delta.function_call and any(delta.function_call.values()) and not delta.tool_calls:
        raise StreamDecodeError("it uses `function_call` instead of `tool_calls`")
