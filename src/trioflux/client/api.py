"""HTTP requests to the server: authorization, token refresh and error translation."""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import attrs
import httpx
import msgspec
import trio

from trioflux.client.errors import ConnectionLost, UnexpectedReply, build_http_error
from trioflux.core.encoding import replace_surrogates
from trioflux.core.errors import ConfigError, InvalidRequest, Unauthorized
from trioflux.models.http.request_body import make_body_cancel_safe

T = TypeVar("T")
TokenSource = Callable[[], "str | Awaitable[str | None] | None"]

_RESPONSE_TIMEOUT = httpx.Timeout(30)
# `Stream` applies its own idle timeout, derived from the server's heartbeat interval.
_STREAM_TIMEOUT = httpx.Timeout(30, read=None)
# httpx applies the write timeout to the whole body.
_UPLOAD_TIMEOUT = httpx.Timeout(60, write=3600)


@attrs.frozen
class RawBody:
    """A request body that is sent as it is, and not as JSON."""

    data: bytes
    media_type: str


def quote_segment(id: str) -> str:
    """Return `id` as one segment of a URL's path."""
    return quote(replace_surrogates(id), safe="")


class Api:
    """Sends requests to the server at `base_url`."""

    def __init__(
        self,
        http_client: httpx.AsyncClient,
        base_url: str,
        token: str | TokenSource | None,
        refresh_token: TokenSource | None,
    ) -> None:
        self._http_client = http_client
        self._base_url = _normalize_url(base_url)
        self._token = token
        self._refresh_token = refresh_token
        self._refresh_lock = trio.Lock()
        self._refresh_count = 0
        self._refresh_error: Exception | None = None
        # Maps the rejected token to the one that `refresh_token` returned.
        self._renewed_tokens: dict[str | None, str] = {}

    async def request_json(
        self, method: str, path: str, response_type: type[T], body: object = None, **query: object
    ) -> T:
        """Send a request with `body` and `query`, and decode the response as `response_type`."""
        response = await self.request(method, path, body, query=query)
        try:
            return msgspec.json.decode(response.content or b"null", type=response_type)
        except msgspec.DecodeError as error:
            message = f"{response.url} did not return a trioflux response: {error}"
            raise UnexpectedReply(message, response.status_code) from None

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: dict[str, Any] | None = None,
        cursor: str | None = None,
        stream: bool = False,
    ) -> httpx.Response:
        """Send a request and return its 2xx response, which the caller closes if `stream` is set.

        After a 401, refreshes the token and retries once. Any other failure raises the matching
        `TriofluxError`.
        """
        content, media_type = None, ""
        timeout = _STREAM_TIMEOUT if stream else _RESPONSE_TIMEOUT
        if isinstance(body, RawBody):
            content, media_type, timeout = body.data, body.media_type, _UPLOAD_TIMEOUT
        elif body is not None:
            content, media_type = _encode_body(body), "application/json"
        request = self._http_client.build_request(
            method,
            self._base_url + path,
            content=content,
            params={name: value for name, value in (query or {}).items() if value is not None},
            headers={"Accept": "text/event-stream" if stream else "application/json"},
            timeout=timeout,
        )
        if media_type:
            request.headers["Content-Type"] = media_type
        if cursor is not None:
            request.headers["Last-Event-ID"] = cursor

        refresh_count, token = self._refresh_count, await _resolve_token(self._token)
        try:
            return await self._send_request(request, token, stream)
        except Unauthorized as error:
            if self._refresh_token is None:
                raise
            await self._refresh_once(refresh_count, token)
            if self._refresh_error:
                raise error from self._refresh_error
        return await self._send_request(request, await _resolve_token(self._token), stream)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert transport errors and timeouts to `ConnectionLost`."""
        try:
            yield
        except (httpx.RequestError, trio.TooSlowError) as error:
            cause = str(error) or "the request timed out"
            raise ConnectionLost(f"cannot reach {self._base_url}: {cause}") from error

    async def _send_request(
        self, request: httpx.Request, token: str | None, stream: bool
    ) -> httpx.Response:
        if token := (self._renewed_tokens.get(token, token) or "").strip():
            if not (token.isascii() and token.isprintable()):
                raise Unauthorized("the token must contain only printable ASCII characters")
            request.headers["Authorization"] = f"Bearer {token}"
        with self.translate_errors():
            response = await self._http_client.send(make_body_cancel_safe(request), stream=stream)
            if response.is_success:
                return response
            await response.aread()
        raise build_http_error(response)

    async def _refresh_once(self, previous_refresh_count: int, stale_token: str | None) -> None:
        """Call `refresh_token`, unless another request has since `previous_refresh_count`."""
        async with self._refresh_lock:
            if self._refresh_count != previous_refresh_count:
                return
            try:
                new_token = await _resolve_token(self._refresh_token)
            except Exception as error:
                self._refresh_error = error
            else:
                self._refresh_error = None
                self._renewed_tokens = {stale_token: new_token} if new_token else {}
            self._refresh_count += 1


def _encode_body(body: object) -> bytes:
    """Encode `body` as JSON, with U+FFFD for each lone surrogate, which msgspec would refuse."""
    try:
        text = json.dumps(msgspec.to_builtins(body), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the request cannot be sent as JSON: {error}") from None
    return replace_surrogates(text).encode()


async def _resolve_token(source: str | TokenSource | None) -> str | None:
    value = source() if callable(source) else source
    return await value if inspect.isawaitable(value) else value


def _normalize_url(text: str) -> str:
    text = text.strip()
    text = text if "://" in text else f"http://{text}"
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise ConfigError(f"{text!r} is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ConfigError(f"{text!r} is not an http or https URL")
    # A URL copied from the chat page has a fragment.
    return str(url.copy_with(query=None, fragment=None)).rstrip("/")
