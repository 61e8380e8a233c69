"""The stream decoder for OpenAI's Responses API."""

from typing import Any

import attrs
import msgspec
from msgspec import Struct

from trioflux.core.encoding import encode_json
from trioflux.core.limits import Limits
from trioflux.core.messages import Usage
from trioflux.core.sse import Event
from trioflux.models.decoding import (
    KEEP_ALIVE_EVENT_TYPES,
    OBJECT_OVERHEAD_BYTES,
    Decoder,
    ProviderErrorEvent,
    StreamDecodeError,
    parse_tool_call,
)
from trioflux.models.error_classification import ErrorClassifier
from trioflux.models.prompt import Delta, Finish, Reply
from trioflux.models.wire.usage import update_usage

Json = dict[str, Any]

# The type of the item that each delta event belongs to.
_ITEM_TYPE_BY_DELTA_EVENT = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_summary.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
}
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")
# Items that have no frame type, or that require a result that no tool gives.
_UNSUPPORTED_ITEM_TYPES = (
    *("image_generation_call", "computer_call", "custom_tool_call", "local_shell_call"),
    *("apply_patch_call", "mcp_approval_request"),
)


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[Json] | None = None
    usage: Any = None
    error: Any = None
    incomplete_details: Json | None = None


class _Event(Struct, gc=False):
    type: str = ""
    output_index: int | None = None
    delta: Any = None
    item: Json | None = None
    text: Any = None
    arguments: Any = None
    annotation: Any = None
    response: _Response | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


@attrs.define
class _Item:
    type: str
    fields: Json = attrs.Factory(dict)
    # A message's text, or a call's arguments.
    streamed: bytearray = attrs.Factory(bytearray)
    has_emitted_text: bool = False
    is_done: bool = False


class ResponsesDecoder(Decoder):
    """Decodes one stream of the Responses API."""

    def __init__(self, usage: Usage, limits: Limits, classifier: ErrorClassifier) -> None:
        super().__init__(usage, limits, classifier)
        self._items: list[_Item] = []
        # Keyed by `output_index`, because some servers change an item's id on every event.
        self._items_by_index: dict[int | None, _Item] = {}

    def _decode_events(self, events: list[Event], deltas: list[Delta]) -> None:
        for sse_event in events:
            if sse_event.type == "error":
                raise ProviderErrorEvent(sse_event.data)
            try:
                event = _decode_event(sse_event.data)
            except msgspec.DecodeError:
                is_padding = sse_event.data.strip() in (b"", b"[DONE]")
                if is_padding or sse_event.type in KEEP_ALIVE_EVENT_TYPES:
                    continue
                event = self._decode_masked(_decode_event, sse_event.data)
            kind = event.type or sse_event.type
            if item_type := _ITEM_TYPE_BY_DELTA_EVENT.get(kind):
                self.event_count += 1
                item = self._items_by_index.get(event.output_index)
                if item is None or item.type != item_type:
                    item = self._create_item(event.output_index, item_type)
                if not isinstance(text := event.delta, str):
                    raise StreamDecodeError(f"the `delta` of {kind} is not a string")
                self._append_text(item, text, deltas)
            elif event.error or kind in ("error", "response.error"):
                raise ProviderErrorEvent(sse_event.data)
            elif kind in _TERMINAL_EVENTS:
                self.event_count += 1
                self._finish_response(kind, event.response or _Response(), deltas)
                return
            elif kind.startswith("response."):
                self.event_count += 1
                self._read_item_event(kind, event, deltas)

    def _append_text(self, item: _Item, text: str, deltas: list[Delta]) -> None:
        if not text:
            return
        item.has_emitted_text = True
        if item.type == "message":
            item.streamed += text.encode()
            deltas.append((False, text))
        elif item.type == "reasoning":
            deltas.append((True, text))
        else:
            self._count_buffered_bytes(len(text))
            item.streamed += text.encode()

    def _create_item(self, index: int | None, item_type: str) -> _Item:
        if item_type in _UNSUPPORTED_ITEM_TYPES:
            raise StreamDecodeError(f"it has an item of the unsupported type {item_type!r}")
        self._count_buffered_bytes(OBJECT_OVERHEAD_BYTES)
        if item_type == "function_call":
            self._count_tool_call()
        self._items.append(item := _Item(item_type))
        self._items_by_index[index] = item
        return item

    def _read_item_event(self, kind: str, event: _Event, deltas: list[Delta]) -> None:
        item = self._items_by_index.get(event.output_index)
        if event.item and kind in ("response.output_item.added", "response.output_item.done"):
            item_type, is_done = str(event.item.get("type")), kind.endswith("done")
            is_new = item is None or item.type != item_type or item.is_done
            if item is None or is_new or (item.fields and not is_done):
                item = self._create_item(event.output_index, item_type)
            self._update_item(item, event.item, deltas, is_done=is_done)
        elif kind == "response.output_text.annotation.added":
            self._add_source(event.annotation)
        elif item and kind == "response.function_call_arguments.done" and event.arguments:
            self._update_item(item, {"arguments": event.arguments}, deltas, is_done=False)
        elif item and not item.has_emitted_text and kind == "response.output_text.done":
            self._append_text(item, event.text if isinstance(event.text, str) else "", deltas)

    def _update_item(
        self, item: _Item, fields: Json, deltas: list[Delta], *, is_done: bool
    ) -> None:
        self._count_buffered_bytes(len(encode_json(fields)))
        item.fields |= {name: value for name, value in fields.items() if value}
        item.is_done = is_done
        if not is_done or item.type not in ("message", "reasoning"):
            return
        parts = _get_list(fields, "content") or _get_list(fields, "summary")
        parts = [part for part in parts if isinstance(part, dict)]
        if not item.has_emitted_text:  # the server sent no deltas
            for part in parts:
                text = part.get("text") or part.get("refusal")
                self._append_text(item, text if isinstance(text, str) else "", deltas)
        for part in parts:
            for annotation in _get_list(part, "annotations"):
                self._add_source(annotation)

    def _finish_response(self, kind: str, response: _Response, deltas: list[Delta]) -> None:
        if response.error or kind == "response.failed" or response.status == "failed":
            raise ProviderErrorEvent(encode_json({"error": response.error or "it failed"}))
        # `output` may be empty or omit items, so it only supplies what no event did.
        streamed_types = {item.type for item in self._items}
        for index, fields in enumerate(response.output or ()):
            item, item_type = self._items_by_index.get(index), str(fields.get("type"))
            if item_type not in streamed_types:
                item = self._create_item(index, item_type)
            if item and item.type == item_type and not item.is_done:
                self._update_item(item, fields, deltas, is_done=True)
        update_usage(self._usage, response.usage)
        if kind == "response.incomplete" or response.status == "incomplete":
            reason = (response.incomplete_details or {}).get("reason")
            self.finish_reason = str(reason or "length")
        else:
            self.finish_reason = response.status or "completed"
        self.is_finished = True

    def _build_reply(self, text: str, finish: Finish) -> Reply:
        calls, stored_items = [], []
        for item in self._items:
            fields = item.fields | {"type": item.type}
            stored: Json = {
                name: fields[name] for name in ("type", "id", "phase") if name in fields
            }
            if item.type == "message":
                stored["text"] = item.streamed.decode()
                text += stored["text"]
            elif item.type == "function_call":
                arguments = fields.get("arguments") if item.is_done else None
                arguments = arguments or item.streamed.decode() or fields.get("arguments", "")
                calls.append(
                    parse_tool_call(
                        str(fields.get("call_id") or fields.get("id", "")),
                        str(fields.get("name", "")),
                        arguments
                        if isinstance(arguments, str)
                        else encode_json(arguments).decode(),
                        is_truncated=finish == "length" and fields.get("status") != "completed",
                    )
                )
            elif not item.is_done:
                continue
            elif item.type != "reasoning":
                stored = fields  # a tool that the provider ran, such as a web search
            elif kept_names := fields.keys() & {"encrypted_content", "content"}:
                stored |= {name: fields[name] for name in sorted(kept_names)}
                stored["summary"] = fields.get("summary", [])
            else:
                continue  # with `store: false`, the server cannot resolve a bare id
            stored_items.append(stored)
        has_state = (text or calls) and any(
            item["type"] == "reasoning" or "phase" in item for item in stored_items
        )
        return Reply(text, tuple(calls), finish, {"items": stored_items} if has_state else None)


def _get_list(fields: Json, name: str) -> list[Any]:
    return value if isinstance(value := fields.get(name), list) else []
