"""The `/files` routes."""

import mimetypes
from urllib.parse import quote

from quart import Blueprint, Request, Response
from quart.blueprints import BlueprintSetupState

from trioflux.core.errors import InvalidRequest, TooLarge
from trioflux.core.files import FileInfo
from trioflux.web.http.operations import describe_operation
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import get_current_request, read_query
from trioflux.web.http.responses import build_json_response, build_no_content_response
from trioflux.web.http.streamed_bodies import stream_parts
from trioflux.web.http.uploads import UploadMiddleware, get_upload_body
from trioflux.web.protocols.native.schemas import UploadQuery

_PATH = "/files"
# curl and urllib send the second type by default, whatever the body is.
_UNSPECIFIED_TYPES = ("", "application/x-www-form-urlencoded")
_DOWNLOAD_HEADERS = {
    "Cache-Control": "private, no-cache, no-transform",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "X-Content-Type-Options": "nosniff",
}

files = Blueprint("files", __name__, url_prefix=_PATH)


@files.post("", strict_slashes=False)
@describe_operation(body=bytes, query=UploadQuery, response=FileInfo, status=201)
async def upload_file() -> Response:
    """Store the request's body as a file."""
    context, request = get_request_context(), get_current_request()
    name, limit = read_query(UploadQuery).name, context.runtime.limits.max_file_bytes
    if (request.content_length or 0) > limit:
        raise TooLarge(f"the file is larger than max_file_bytes ({limit})")
    media_type = _get_media_type(request, name)
    info = await context.runtime.files.upload(
        await get_upload_body(), name=name, media_type=media_type, user=context.user
    )
    return build_json_response(info, 201)


@files.get("/<id>", strict_slashes=False)
@describe_operation(response=bytes)
async def download_file(id: str) -> Response:
    """Return the bytes of the file `id`, as an attachment that cannot run script."""
    context = get_request_context()
    info = await context.runtime.files.get_info(id, user=context.user)
    headers = {
        **_DOWNLOAD_HEADERS,
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(info.name or id, safe='')}",
        "Content-Length": str(info.size),
    }
    # A <script> element ignores these headers, but `nosniff` makes it refuse plain text.
    is_script = "script" in info.media_type.replace("postscript", "")
    parts = await context.runtime.files.get_parts(id, user=context.user)
    return stream_parts(parts, "text/plain" if is_script else info.media_type, headers)


@files.delete("/<id>", strict_slashes=False)
@describe_operation(has_no_content=True)
async def delete_file(id: str) -> Response:
    """Delete the file `id`."""
    context = get_request_context()
    await context.runtime.files.delete(id, user=context.user)
    return build_no_content_response()


@files.record_once
def _install_upload_middleware(state: BlueprintSetupState) -> None:
    state.app.asgi_app = UploadMiddleware(state.app, upload_file, _PATH)  # type: ignore[attr-defined, arg-type]


def _get_media_type(request: Request, name: str) -> str:
    """Return the file's type. Raises `InvalidRequest` if the body is not the file's own bytes."""
    if request.mimetype == "multipart/form-data":
        raise InvalidRequest("send the file's bytes as the body, not as multipart/form-data")
    if (coding := request.headers.get("Content-Encoding", "").lower()) not in ("", "identity"):
        raise InvalidRequest(f"the body has the Content-Encoding {coding!r:.40}: send it unencoded")
    if request.mimetype not in _UNSPECIFIED_TYPES:
        return request.mimetype
    media_type, compression = mimetypes.guess_type(f"/{name}")
    return media_type if media_type and not compression else "application/octet-stream"
