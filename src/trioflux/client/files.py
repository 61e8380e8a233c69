"""Uploading and downloading files."""

from functools import partial
from urllib.parse import unquote

import attrs

from trioflux.client.api import Api, RawBody, quote_segment
from trioflux.client.errors import call_with_retries, is_resend_requested
from trioflux.core.encoding import replace_surrogates
from trioflux.core.errors import InvalidRequest
from trioflux.core.files import File, FileInfo


@attrs.frozen
class RemoteFiles:
    """The user's files on the server. Another user's file is `NotFound`."""

    _api: Api

    async def upload(self, data: bytes, *, name: str = "", media_type: str = "") -> FileInfo:
        """Store a file, and return its description, whose `id` goes in `attachment_ids`.

        Args:
            data: The file's bytes.
            name: The file's name.
            media_type: Its type, such as `image/png`. By default, the server infers it from `name`.

        Raises:
            InvalidRequest: `name` or `media_type` is invalid.
            TooLarge: The file is over `max_file_bytes`, or the user would be over a quota.
        """
        if not (media_type.isascii() and media_type.isprintable()):
            raise InvalidRequest(f"media_type must be printable ASCII, not {media_type!r:.80}")
        body, name = RawBody(data, media_type.strip()), replace_surrogates(name)
        request = partial(self._api.request_json, "POST", "/files", FileInfo, body, name=name)
        return await call_with_retries(request, is_resend_requested)

    async def read(self, file_id: str) -> File:
        """Return the whole file `file_id`."""
        response = await self._api.request("GET", f"/files/{quote_segment(file_id)}")
        name = unquote(response.headers.get("Content-Disposition", "").partition("UTF-8''")[2])
        media_type = response.headers.get("Content-Type", "")
        info = FileInfo(file_id, name, media_type, len(response.content))
        return File.create(info, response.content)

    async def delete(self, file_id: str) -> None:
        """Delete the file `file_id`, even if messages refer to it."""
        await self._api.request("DELETE", f"/files/{quote_segment(file_id)}")
