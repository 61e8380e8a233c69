"""Converting an uploaded file to the attachment that a model receives."""

import mimetypes

import trio

from trioflux.core.files import File
from trioflux.models.prompt import Attachment, Document, Image

# The formats that every provider with image input accepts.
_IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
_BINARY_TYPE_PREFIXES = ("image/", "audio/", "video/", "font/")
_GENERIC_TYPES = ("", "application/octet-stream")

UNREADABLE_FILE_NOTE = "(The user attached a file here, which this model cannot read.)"


async def convert_file(file: File) -> Attachment:
    """Return `file` as an image, a PDF document or text, or else a note that names it."""
    media_type = file.media_type.partition(";")[0].strip().lower()
    if media_type in _GENERIC_TYPES:
        media_type = mimetypes.guess_type(file.name)[0] or media_type
    media_type = media_type.replace("image/jpg", "image/jpeg")
    return await trio.to_thread.run_sync(_encode_file, file, media_type, abandon_on_cancel=True)


def _encode_file(file: File, media_type: str) -> Attachment:
    import charset_normalizer  # slow to import

    if media_type == "application/pdf":
        return Document(file, media_type, file.name)
    if media_type in _IMAGE_TYPES:
        return Image.from_bytes(file, media_type)
    is_binary = media_type.startswith(_BINARY_TYPE_PREFIXES) and media_type != "image/svg+xml"
    if not is_binary and (match := charset_normalizer.from_bytes(file).best()) is not None:
        return f"(The attached file {file.name!r} begins.)\n{match}\n(The file ends.)"
    return f"(The user attached {file.name!r}, of type {media_type}, which this model cannot read.)"
