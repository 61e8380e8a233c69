"""Stores the files in a client's messages. No URL is ever fetched."""

import base64
import mimetypes
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import attrs
import trio

from trioflux.core.errors import InvalidRequest, NotFound, TooLarge
from trioflux.core.files import FILE_ID_PREFIX
from trioflux.core.messages import Message
from trioflux.web.http.request_context import get_request_context
from trioflux.web.protocols.client_history import ClientFile, ClientMessage

_FILE_OMITTED_NOTE = "(A file was attached here, and was left out.)"
_FILE_REFERENCE = re.compile(rf"(?:[^?#]*/files/)?({FILE_ID_PREFIX}\w+)/?(?:[?#].*)?", re.ASCII)


async def store_file(file: ClientFile) -> str:
    """Return the id of `file`, after storing it for the request's user if it is inline.

    Raises:
        InvalidRequest: Its URL is of another kind, or is malformed.
        NotFound: It names an upload that the user does not have.
        TooLarge: It is over a limit or a quota.
    """
    context = get_request_context()
    if file.url[:5].lower() == "data:":
        media_type, data = await trio.to_thread.run_sync(_decode_data_url, file.url)
        info = await context.runtime.files.upload(
            data,
            name=file.name,
            # A browser reports no type for an extension that it does not know.
            media_type=file.media_type or media_type or mimetypes.guess_type(file.name)[0] or "",
            user=context.user,
            deduplicate=True,
        )
        return info.id
    if match := _FILE_REFERENCE.fullmatch(file.url):
        return (await context.runtime.files.get_info(match[1], user=context.user)).id
    raise InvalidRequest("a file's URL must be a data URL, or this server's /files/ID")


async def attach_files(
    message: Message, files: Sequence[ClientFile], skipped_errors: tuple[type[Exception], ...]
) -> Message:
    """Return `message` with `files` stored and attached.

    A file that fails with one of `skipped_errors` becomes a note. Other errors are raised.
    """
    file_ids = []
    for file in files:
        with suppress(*skipped_errors):
            file_ids.append(await store_file(file))
    content = message.content
    if len(file_ids) < len(files):
        content = f"{content}\n{_FILE_OMITTED_NOTE}".lstrip()
    return attrs.evolve(message, content=content, attachment_ids=tuple(file_ids))


async def convert_new_message(message: ClientMessage) -> Message:
    """Return the message to answer. Raises `InvalidRequest` if it is empty, or `TooLarge`."""
    if not (message.text or message.files):
        raise InvalidRequest("the message has no text and no file")
    return await attach_files(
        Message("user", message.text, message.id), message.files, (InvalidRequest, NotFound)
    )


async def convert_earlier_message(message: Message, files: Sequence[ClientFile]) -> Message:
    """Return `message` with `files`. A client resends a refused file, so that is not an error."""
    if not files:
        return message
    return await attach_files(message, files, (InvalidRequest, NotFound, TooLarge))


async def convert_to_history(messages: Iterable[ClientMessage]) -> list[Message]:
    """Return the non-empty `messages` as a session's history."""
    return [
        await convert_earlier_message(Message(each.role, each.text, each.id), each.files)
        for each in messages
        if each.text or each.files
    ]


def _decode_data_url(url: str) -> tuple[str, bytes]:
    header, comma, body = url[5:].partition(",")
    try:
        if not comma:
            raise ValueError("it has no comma")
        data = unquote_to_bytes(body)
        if header.lower().endswith(";base64"):
            data = b"".join(data.split()).rstrip(b"=")
            data = base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError as error:
        raise InvalidRequest(f"cannot decode a file's data URL: {error}") from None
    return header.partition(";")[0], data
