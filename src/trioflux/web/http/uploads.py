"""Request bodies that a view consumes as they arrive, outside Quart's buffer and its size limit."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

import trio
from quart import Quart
from werkzeug.exceptions import HTTPException, RequestTimeout

from trioflux.web.http.request_context import ASGIApp
from trioflux.web.http.requests import BODY_TIMEOUT_SECONDS, get_current_request, read_body

_SCOPE_KEY = "trioflux.upload"


class UploadBody:
    """An async iterator over a request body. Raises `RequestTimeout` if the client stalls."""

    def __init__(
        self, receive: Callable[[], Awaitable[Any]], send: Callable[[Any], Awaitable[None]]
    ) -> None:
        self._receive, self._send = receive, send
        self._chunk_sender, self._chunk_receiver = trio.open_memory_channel[bytes](0)
        self._has_sent_empty_body = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        with trio.move_on_after(BODY_TIMEOUT_SECONDS):
            return await anext(self._chunk_receiver)
        raise RequestTimeout(f"no part of the body arrived for {BODY_TIMEOUT_SECONDS} seconds")

    async def receive(self) -> Any:
        """Give Quart an empty body, then pass the real one to the iterator until a disconnect."""
        if not self._has_sent_empty_body:
            self._has_sent_empty_body = True
            return {"type": "http.request", "body": b"", "more_body": False}
        while (message := await self._receive())["type"] == "http.request":
            with suppress(trio.BrokenResourceError):
                await self._chunk_sender.send(message.get("body", b""))
            if not message.get("more_body"):
                self._chunk_sender.close()
        return message

    async def send(self, message: Any) -> None:
        """Send a response `message`. The rest of the body is discarded from then on."""
        self._chunk_receiver.close()
        await self._send(message)


async def get_upload_body() -> UploadBody | bytes:
    """Return the current request's body, in a view that `UploadMiddleware` was given."""
    body = get_current_request().scope.get(_SCOPE_KEY)
    # Under a subdomain the middleware matches no route, so the limits of a JSON body apply.
    return body if isinstance(body, UploadBody) else bytes(await read_body())


class UploadMiddleware:
    """Wraps `app.asgi_app`, and diverts the body of each POST that is routed to `view`.

    `path_suffix` is the last segment of the view's path, so that no other request is routed twice.
    """

    def __init__(self, app: Quart, view: Callable[..., Any], path_suffix: str) -> None:
        self._app, self._view = app, view
        self._path_suffixes = (path_suffix, f"{path_suffix}/")
        self._asgi_app: ASGIApp = app.asgi_app

    def __call__(self, scope: Any, receive: Any, send: Any) -> Awaitable[None]:
        if scope.get("method") != "POST" or not self._is_upload(scope):
            return self._asgi_app(scope, receive, send)
        body = UploadBody(receive, send)
        return self._asgi_app(scope | {_SCOPE_KEY: body}, body.receive, body.send)

    def _is_upload(self, scope: Any) -> bool:
        if not scope["path"].endswith(self._path_suffixes):
            return False
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        with suppress(HTTPException):
            endpoint, _ = self._app.url_map.bind("").match(path, "POST")
            return self._app.view_functions[endpoint] is self._view
        return False
