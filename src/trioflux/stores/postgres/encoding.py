"""Converts records to the operations in `sql/`, and rows to records."""

import hashlib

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

SESSION_COLUMNS = "record, control, last_id, gap_start, gap_end"

# It writes bytes as base64, and an infinite number as null.
encode_operation = msgspec.json.Encoder().encode


def encode_text(text: str) -> bytes:
    """Return an id or a key as it is stored, even with a lone surrogate."""
    return text.encode(errors="surrogatepass")


def compute_owner_key(owner: str | None) -> bytes:
    """Return the value of the column `owner_key`."""
    return b"" if owner is None else hashlib.sha256(encode_text(owner)).digest()


def encode_chunk(chunk: Chunk) -> dict[str, object]:
    """Return the fields that describe `chunk`."""
    return {"first_id": chunk.first_id, "last_id": chunk.last_id, "data": chunk.data}


def encode_change(change: Change, limits: Limits) -> dict[str, object]:
    """Return the operation `write`. Raises `StoreError`."""
    session, control, entries = change.session, change.session.control, change.entries
    fields: dict[str, object] = {
        "name": "write",
        "id": encode_text(session.id),
        "owner_key": compute_owner_key(session.owner),
        "creates": change.creates,
        "created_at": session.created_at,
        "record_bytes": RECORD_BYTES,
        "entries": [{"key": encode_text(key), "data": data} for key, data in entries.items()],
        "files": [{"id": encode_text(file_id)} for file_id in change.file_ids],
    }
    if change.checks_quota:
        fields["max_session_bytes"] = limits.max_session_bytes
        fields["max_user_bytes"] = _get_user_quota(session.owner, limits)
    try:
        messages = [encode_message(message) for message in change.messages]
        if change.writes_record:
            fields["record"] = _encode_record(change, messages)
        if change.writes_control:
            fields["control"] = {
                "version": encode_text(control.version),
                "expected_version": _encode_optional(change.expected_control_version),
                "json": encode_json(control),
                "queue_node": _encode_optional(control.queue_node),
            }
    except ENCODING_ERRORS as error:
        raise build_encoding_error(error) from error
    fields["added_bytes"] = sum(len(data or b"") for data in [*messages, *entries.values()])
    return fields


def encode_file(record: FileRecord, part: bytes | None, limits: Limits) -> dict[str, object]:
    """Return the operation `write_file`. Raises `StoreError`."""
    try:
        encoded_record = encode_json(record)
    except ENCODING_ERRORS as error:
        raise build_encoding_error(error) from error
    return {
        "name": "write_file",
        "id": encode_text(record.id),
        "owner_key": compute_owner_key(record.owner),
        "json": encoded_record,
        "record_bytes": RECORD_BYTES,
        "expires_at": record.expires_at,
        "part": None if part is None else bytes(part),
        "part_index": record.part_count - 1,
        "max_user_bytes": _get_user_quota(record.owner, limits),
    }


def decode_session_row(
    encoded_record: bytes, encoded_control: bytes, last_id: int, gap_start: int | None, gap_end: int
) -> SessionRecord:
    """Return the session with the values of `SESSION_COLUMNS`. Raises `StoreError`."""
    record = decode_record(decode_session, encoded_record, encoded_control)
    if gap_start is not None:
        record = attrs.evolve(record, id_gaps=(*record.id_gaps, (gap_start, gap_end)))
    return record if record.last_id == last_id else attrs.evolve(record, last_id=last_id)


def _encode_optional(text: str | None) -> bytes | None:
    return None if text is None else encode_text(text)


def _get_user_quota(owner: str | None, limits: Limits) -> float | None:
    return None if owner is None else limits.max_user_bytes


def _encode_record(change: Change, messages: list[bytes]) -> dict[str, object]:
    record = change.session
    fields: dict[str, object] = {
        "version": encode_text(record.version),
        "expected_version": _encode_optional(change.expected_version),
        "expected_last_id": change.expected_last_id,
        "last_id": record.last_id,
        "json": encode_session(record),
        "updated_at": record.updated_at,
        "running_node": _encode_optional(record.running_node),
        "first_message": change.first_message,
        "messages": messages,
    }
    if change.chunk:
        fields["chunk"] = encode_chunk(change.chunk)
    if turn := record.turn:
        fields["turn"] = {
            "id": encode_text(turn.id),
            "first_id": turn.first_id,
            "last_id": turn.last_id,
            "expires_at": turn.expires_at,
            "json": encode_json(turn),
        }
    return fields
