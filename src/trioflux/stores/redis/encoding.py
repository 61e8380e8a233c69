"""Converts records to the arguments of the Lua operations, and their results to records."""

import struct

import attrs
import msgspec

from trioflux.core.encoding import encode_json
from trioflux.core.frames import Chunk
from trioflux.core.limits import Limits
from trioflux.core.records import (
    Change,
    FileRecord,
    SessionRecord,
    decode_session,
    encode_message,
    encode_session,
)
from trioflux.stores.base import RECORD_BYTES
from trioflux.stores.encoding import ENCODING_ERRORS, build_encoding_error, decode_record

_MSGPACK_STRING_32 = b"\xdb"
_pack = msgspec.msgpack.Encoder().encode


def encode_operation(name_and_arguments: tuple[object, ...]) -> bytes:
    """Return one operation of a batch, as `batch_end.lua` reads it. Raises `StoreError`."""
    try:
        packed = _pack(name_and_arguments)
    except ENCODING_ERRORS as error:
        raise build_encoding_error(error) from error
    return len(packed).to_bytes(4) + packed


def encode_bytes(data: bytes) -> msgspec.Raw:
    """Return `data` as a msgpack string, because the decoder in Redis's Lua has no binary type."""
    return msgspec.Raw(_MSGPACK_STRING_32 + len(data).to_bytes(4) + data)


def encode_chunk(chunk: Chunk) -> tuple[int, int, msgspec.Raw]:
    """Return the arguments that describe `chunk`."""
    return chunk.first_id, chunk.last_id, encode_bytes(chunk.data)


def encode_rank(timestamp: float, session_id: str) -> str:
    """Return text that sorts as `(timestamp, session_id)` does."""
    return f"{struct.pack('>d', max(0.0, timestamp)).hex()} {session_id}"


def encode_change(change: Change, limits: Limits) -> dict[str, object]:
    """Return the `change` argument of the operation `write`. Raises `StoreError`."""
    session, control = change.session, change.session.control
    fields: dict[str, object] = {
        "owner": session.owner or "",
        "record_bytes": RECORD_BYTES,
        # A Lua table cannot hold nil, so false marks a deletion.
        "entries": {
            key: False if value is None else encode_bytes(value)
            for key, value in change.entries.items()
        },
        "file_ids": list(change.file_ids),
    }
    if change.creates:
        fields |= {"creates": True, "rank": encode_rank(session.created_at, session.id)}
    if change.checks_quota:
        fields["max_session_bytes"] = float(limits.max_session_bytes)
        fields["max_user_bytes"] = _get_user_quota(session.owner, limits)
    try:
        if change.writes_record:
            fields["record"] = _encode_record(change)
        if change.writes_control:
            fields["control"] = {
                "version": control.version,
                "expected_version": change.expected_control_version,
                "json": encode_bytes(encode_json(control)),
                "queue_node": control.queue_node,
            }
    except ENCODING_ERRORS as error:
        raise build_encoding_error(error) from error
    return fields


def encode_file(record: FileRecord, part: bytes | None, limits: Limits) -> dict[str, object]:
    """Return the `file` argument of the operation `write_file`. Raises `StoreError`."""
    try:
        encoded_record = encode_json(record)
    except ENCODING_ERRORS as error:
        raise build_encoding_error(error) from error
    return {
        "owner": record.owner or "",
        "record": encode_bytes(encoded_record),
        "record_bytes": RECORD_BYTES,
        "expires_at": record.expires_at,
        "part": None if part is None else encode_bytes(part),
        "part_index": record.part_count - 1,
        "max_user_bytes": _get_user_quota(record.owner, limits),
    }


def decode_session_result(
    encoded_record: bytes, encoded_control: bytes, encoded_last_id: bytes, gaps: bytes | None
) -> SessionRecord:
    """Return the session in a result of the operation `get_session`. Raises `StoreError`."""
    record = decode_record(decode_session, encoded_record, encoded_control)
    if gaps:
        bounds = (gap.split(b"-") for gap in gaps.split())
        id_gaps = tuple((int(first), int(last)) for first, last in bounds)
        record = attrs.evolve(record, id_gaps=id_gaps)
    last_id = decode_record(int, encoded_last_id)
    return record if record.last_id == last_id else attrs.evolve(record, last_id=last_id)


def _get_user_quota(owner: str | None, limits: Limits) -> float | None:
    return None if owner is None else float(limits.max_user_bytes)


def _encode_record(change: Change) -> dict[str, object]:
    record, turn = change.session, change.session.turn
    if record.id_gaps and record.id_gaps[-1][1] > record.last_id:  # a provisional gap
        record = attrs.evolve(record, id_gaps=record.id_gaps[:-1])
    fields: dict[str, object] = {
        "version": record.version,
        "expected_version": change.expected_version,
        "expected_last_id": change.expected_last_id,
        "json": encode_bytes(encode_session(record)),
        "update_rank": encode_rank(record.updated_at, record.id),
        "running_node": record.running_node,
        "first_message": change.first_message,
        "messages": [encode_bytes(encode_message(message)) for message in change.messages],
        "chunk": change.chunk and encode_chunk(change.chunk),
    }
    if turn:
        fields["turn"] = {
            "id": turn.id,
            "first_id": turn.first_id,
            "expires_at": turn.expires_at,
            "json": encode_bytes(encode_json(turn)),
        }
    return fields
