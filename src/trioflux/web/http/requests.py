"""Reading a request's body and query, with errors that name the cause."""

import codecs
import json
import re
from contextlib import suppress
from typing import TypeVar

import msgspec
import trio
from quart import Request, request
from werkzeug.exceptions import RequestEntityTooLarge, RequestTimeout

from trioflux.core.errors import InvalidRequest, TooLarge, Unavailable
from trioflux.web.http.request_context import RequestContext, get_request_context

T = TypeVar("T")

BODY_TIMEOUT_SECONDS = 60
# These Python codecs are not charsets, and some take quadratic time.
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")
_GZIP_MAGIC = b"\x1f\x8b"
_HIGH_SURROGATE, _LOW_SURROGATE = "[dD][89abAB][0-9a-fA-F]{2}", "[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_LONE_SURROGATE_ESCAPE = re.compile(
    rf"\\u(?:{_HIGH_SURROGATE}(?!\\u{_LOW_SURROGATE})"
    rf"|(?<!\\u{_HIGH_SURROGATE}\\u){_LOW_SURROGATE})"
)


def get_current_request() -> Request:
    """Return `quart.request` without its proxy, which is slow on every attribute access."""
    return request._get_current_object()  # type: ignore[attr-defined, no-any-return]


async def read_json(target_type: type[T]) -> T:
    """Return the JSON body as `target_type`, whatever its Content-Type. An empty body is `{}`.

    Raises `InvalidRequest` if the body does not match, and the errors of `read_json_text`.
    """
    text = await read_json_text()
    try:
        return msgspec.json.decode(text if text and not text.isspace() else "{}", type=target_type)
    except ValueError as error:
        raise InvalidRequest(f"cannot read the JSON body: {error}") from None
    except RecursionError:
        raise InvalidRequest("the JSON body is nested too deeply") from None


async def read_json_text() -> str:
    """Return the body as unparsed JSON text, with each lone surrogate escape replaced by U+FFFD.

    Raises `InvalidRequest` if the body is compressed or is not in its declared charset,
    `TooLarge` past `max_body_bytes`, and `Unavailable` past `max_inflight_body_bytes`.
    """
    data, request = await read_body(), get_current_request()
    coding = "gzip" if data.startswith(_GZIP_MAGIC) else request.headers.get("Content-Encoding")
    if data and coding and coding.lower() in ("gzip", "x-gzip", "deflate", "br", "zstd"):
        raise InvalidRequest(f"the body is compressed with {coding}: send it uncompressed")
    charset = request.mimetype_params.get("charset", "utf-8")
    try:
        codec = codecs.lookup(charset).name
        if codec in _NOT_CHARSETS:
            raise LookupError(f"unknown encoding: {charset}")
        if codec == "utf-8" and not (detected := json.detect_encoding(data)).startswith(codec):
            raise ValueError(
                f"it is {detected.upper()}: send UTF-8, or set charset={detected} in Content-Type"
            )
        text = data.decode(charset).removeprefix("\ufeff")
    except (LookupError, ValueError) as error:
        raise InvalidRequest(f"cannot read the JSON body: {error}") from None
    if _SURROGATE_ESCAPE.search(text):
        # With escaped backslashes rewritten, every remaining backslash starts an escape.
        return _LONE_SURROGATE_ESCAPE.sub("\ufffd", text.replace(r"\\", r"\u005c"))
    return text


async def read_body() -> bytes | bytearray:
    """Return the whole body, within the limits that `read_json_text` names."""
    request, context = get_current_request(), get_request_context()
    limit = context.service.settings.max_body_bytes
    limit = min(limit, request.max_content_length or limit)
    if (declared_bytes := request.content_length or 0) <= limit:
        context.reserve_body(declared_bytes)
        _require_budget(context)
        data = bytearray()
        with trio.move_on_after(BODY_TIMEOUT_SECONDS) as timeout, suppress(RequestEntityTooLarge):
            async for chunk in request.body:
                data += chunk
                if len(data) > limit:
                    break
            else:
                _require_budget(context)
                # A hook of the host app may have consumed the body already.
                return await request.body if declared_bytes and not data else data
        if timeout.cancelled_caught:
            raise RequestTimeout(f"the body took over {BODY_TIMEOUT_SECONDS} seconds to arrive")
    raise TooLarge(f"the body is over max_body_bytes ({limit})")


def _require_budget(context: RequestContext) -> None:
    # A new exception, because raising the stored one would keep the body in a reference cycle.
    if error := context.body_error:
        raise Unavailable(error.message, retry_after=error.retry_after)


def read_query(target_type: type[T]) -> T:
    """Return the non-empty query parameters as `target_type`, or raise `InvalidRequest`."""
    try:
        parameters = {name: value for name, value in get_current_request().args.items() if value}
        return msgspec.convert(parameters, target_type, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"cannot read the query: {error}") from None
