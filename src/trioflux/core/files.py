"""Uploaded files, as callers and agents see them."""

from typing import Self

import attrs

FILE_ID_PREFIX = "tf-file-"


def is_file_id(attachment_id: str) -> bool:
    """Return whether `attachment_id` names an uploaded file, rather than being the app's own id."""
    return attachment_id.startswith(FILE_ID_PREFIX)


@attrs.frozen
class FileInfo:
    """An uploaded file. `size` is in bytes, and `id` goes in a message's `attachment_ids`."""

    id: str
    name: str
    media_type: str
    size: int


class File(bytes):
    """The bytes of an uploaded file, with its `id`, `name` and `media_type`."""

    id: str
    name: str
    media_type: str

    @classmethod
    def create(cls, info: FileInfo, data: bytes) -> Self:
        file = cls(data)
        file.id, file.name, file.media_type = info.id, info.name, info.media_type
        return file
