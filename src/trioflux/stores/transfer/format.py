"""The export format: JSON Lines, with bytes in base64.

`HEADER` is first and `End` is last. A user's files precede the user's sessions. A file is its
`FileStart`, its `FilePart`s and `FileEnd`. A session is its `SessionStart`, its contents and
`SessionEnd`.
"""

from codecs import BOM_UTF8
from typing import BinaryIO

import msgspec
import trio

from trioflux.core.encoding import encode_json
from trioflux.core.errors import ConfigError
from trioflux.core.frames import Chunk
from trioflux.core.messages import Message
from trioflux.core.records import FileRecord, SessionRecord, TurnRecord

_HEADER_PREFIX = b'{"format":"trioflux-export","version":'
HEADER = _HEADER_PREFIX + b"1}"
# Starts the `version` of a session whose import has not finished.
PARTIAL_VERSION_PREFIX = "importing-"


class FileStart(msgspec.Struct, tag="file"):
    record: FileRecord


class FilePart(msgspec.Struct, tag="file_part"):
    data: bytes


class FileEnd(msgspec.Struct, tag="file_end"):
    pass


class SessionStart(msgspec.Struct, tag="session"):
    record: SessionRecord


class Messages(msgspec.Struct, tag="messages"):
    messages: list[Message]


class Entries(msgspec.Struct, tag="entries"):
    entries: dict[str, bytes]


class Frames(msgspec.Struct, tag="frames"):
    first_id: int
    last_id: int
    data: bytes

    def to_chunk(self) -> Chunk:
        return Chunk(self.first_id, self.last_id, self.data)


class PastTurn(msgspec.Struct, tag="turn"):
    """A turn other than the session's latest. It follows its frames."""

    record: TurnRecord


class SessionEnd(msgspec.Struct, tag="session_end"):
    file_ids: list[str]


class End(msgspec.Struct, tag="end"):
    session_count: int


Item = (
    FileStart
    | FilePart
    | FileEnd
    | SessionStart
    | Messages
    | Entries
    | Frames
    | PastTurn
    | SessionEnd
    | End
)
_decode_item = msgspec.json.Decoder(Item).decode


def read_header(source: BinaryIO) -> bytes | None:
    """Return the first line of `source` if it is the header of any version, or else None."""
    line = source.readline(2 * len(HEADER)).removeprefix(BOM_UTF8).strip()
    return line if line.startswith(_HEADER_PREFIX) else None


async def write_item(output: BinaryIO, item: Item) -> None:
    # In a thread, because a full pipe must not block the renewal of the store's lease.
    await trio.to_thread.run_sync(output.write, encode_json(item) + b"\n")


class ExportReader:
    """Reads an export one line at a time. Its methods raise `ConfigError` for invalid input."""

    def __init__(self, source: BinaryIO) -> None:
        self._source = source
        self._line_number = 1

    async def require_header(self) -> None:
        header = await trio.to_thread.run_sync(read_header, self._source)
        if header is None:
            raise ConfigError("the input is not the output of `trioflux store export`")
        if header != HEADER:
            raise ConfigError("the export's format version is not 1: upgrade trioflux")

    async def read_item(self) -> Item:
        line = await trio.to_thread.run_sync(self._source.readline)
        self._line_number += 1
        try:
            item: Item = _decode_item(line)
        except (ValueError, RecursionError) as error:
            if not line.endswith(b"\n"):
                raise ConfigError(f"the export is truncated at line {self._line_number}") from None
            raise self.build_error(str(error)) from None
        return item

    def build_error(self, cause: str) -> ConfigError:
        return ConfigError(f"the export is damaged at line {self._line_number}: {cause}")
