"""Converts JSON records from stored format 1. Every store's migration calls these functions."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from trioflux.core.encoding import encode_json
from trioflux.core.messages import RESULT_TEXTS, Usage
from trioflux.core.records import SessionControl, SessionRecord, TurnRecord

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_STATUS_BY_TEXT = {text: status for status, text in RESULT_TEXTS.items()}


def migrate_session_v1(encoded: bytes, stopped_turn_ids: Sequence[str] = ()) -> SessionRecord:
    """Convert a session's record and its early stops. Raises `msgspec.MsgspecError` if damaged."""
    fields = _decode_object(encoded)
    try:
        if fields["owner"] is not None:
            fields["owner"] = str(fields["owner"])  # format 1 accepted a user of any type
        if turn := fields["turn"]:
            _migrate_turn(turn, fields["node"])
        if fields["status"] == "interrupted":
            fields["interrupt"] = _find_interrupt(turn, fields["open_calls"])
        stops = tuple(id for id in stopped_turn_ids if not turn or id != turn["id"])
        fields["control"] = SessionControl(fields["version"], fields["title"], {}, (), stops)
    except (KeyError, TypeError) as error:
        raise msgspec.ValidationError(f"not a format 1 session: {error!r}") from None
    return msgspec.json.decode(encode_json(fields), type=SessionRecord)


def migrate_turn_v1(encoded: bytes) -> bytes:
    """Return a turn's record in the current format. Raises `msgspec.MsgspecError` if damaged."""
    _migrate_turn(turn := _decode_object(encoded), None)
    return encode_json(msgspec.convert(turn, TurnRecord))


def migrate_message_v1(encoded: bytes) -> bytes:
    """Return a message in the current format. Raises `msgspec.MsgspecError` if damaged."""
    message = _decode_object(encoded)
    if usage := message.get("usage"):
        message["usage"] = _repair_usage(usage)
    if message.get("is_error"):
        message |= {"is_error": True, "status": _STATUS_BY_TEXT.get(message["content"], "error")}
    elif message.get("role") == "tool":
        message |= {"is_error": False, "status": "ok"}
    return encode_json(message)


def _migrate_turn(turn: dict[str, Any], node: str | None) -> None:
    if ending := turn.get("ending"):
        turn["state"] = "ended"
        turn["usage"] = ending["payload"]["usage"] = _repair_usage(ending["payload"].get("usage"))
        if ending["type"] == "interrupt":
            ending["payload"]["kind"] = "approval"
    else:
        turn["node"] = node


def _find_interrupt(turn: dict[str, Any], calls: list[dict[str, Any]]) -> dict[str, Any] | None:
    """None if every call has a result, as when a tool interrupted about its own call."""
    payload = turn["ending"]["payload"]
    call = next((call for call in calls if call["id"] == payload["tool_call"]["id"]), None)
    if not calls:
        return None
    payload["tool_call"] = {key: (call or calls[0])[key] for key in ("id", "name", "arguments")}
    id = payload["interrupt_id"]
    for index, open_call in enumerate(calls):
        open_call["idempotency_key"] = f"{id}-{index}"
    return {"id": id, "kind": "approval", "call": call or calls[0], "turn_id": turn["id"]}


def _repair_usage(usage: dict[str, Any] | None) -> dict[str, Any]:
    """Format 1 stored whatever an agent assigned."""
    usage = usage or {}
    counts = [_repair_token_count(usage.get(name)) for name in ("input_tokens", "output_tokens")]
    return Usage(counts[0], counts[1], bool(usage.get("complete"))).to_json()


def _repair_token_count(value: Any) -> int | None:
    try:
        return Usage(math.ceil(float(value))).input_tokens
    except (TypeError, ValueError, OverflowError):
        return None
