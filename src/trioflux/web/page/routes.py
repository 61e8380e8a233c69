"""The chat page and the browser SDK. Their URLs are relative, so they work under any prefix."""

import hashlib
from functools import cache
from importlib.resources import files

from quart import Blueprint, Response, request

from trioflux.core.errors import NotFound
from trioflux.web.access_control import mark_public
from trioflux.web.page.markdown import render_markdown

# No inline or cross-origin resources, so a model's text cannot run scripts or make requests.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
# Not from `mimetypes`, whose results depend on the machine.
_MEDIA_TYPES = {
    "html": "text/html",
    "js": "text/javascript",
    "css": "text/css",
    "svg": "image/svg+xml",
}

page = Blueprint("page", __name__)
page.post("/markdown", strict_slashes=False)(render_markdown)


@page.get("/")
@mark_public
async def get_index() -> Response:
    """Serve the chat page."""
    return _serve_file("page", "index.html")


@page.get("/client.js", strict_slashes=False)
@mark_public
async def get_sdk() -> Response:
    """Serve the browser SDK."""
    return _serve_file("sdk", "client.js")


@page.get("/page/<name>", strict_slashes=False)
@mark_public
async def get_page_file(name: str) -> Response:
    """Serve the chat page's file `name`, or raise `NotFound`."""
    return _serve_file("page", name)


def _serve_file(directory: str, name: str) -> Response:
    if name not in _load_files(directory):
        raise NotFound("the page has no such file")
    body, etag = _load_files(directory)[name]
    # The comparison is weak, because a proxy that compresses a response weakens its ETag.
    is_cached = request.if_none_match.contains_weak(etag)
    media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
    response = Response(
        b"" if is_cached else body, 304 if is_cached else 200, _HEADERS, mimetype=media_type
    )
    response.set_etag(etag)
    return response


@cache
def _load_files(directory: str) -> dict[str, tuple[bytes, str]]:
    """Return each file's content and ETag by name. The ETag is a hash, so all nodes agree."""
    entries = {}
    for file in files("trioflux.web").joinpath("static", directory).iterdir():
        if file.name.rpartition(".")[2] in _MEDIA_TYPES:
            body = file.read_bytes()
            entries[file.name] = body, hashlib.sha256(body).hexdigest()[:20]
    return entries
