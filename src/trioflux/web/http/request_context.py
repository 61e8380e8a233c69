"""The state of one HTTP request: its user, and the resources held until its response ends."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from functools import partial
from math import inf
from typing import Any

import trio
from quart.wrappers.request import Body

from trioflux.core.errors import Unavailable
from trioflux.core.identity import User
from trioflux.runtime.runtime import Runtime
from trioflux.runtime.session import Session
from trioflux.server.connection import current_connection
from trioflux.server.fast_paths import ReceiveQueue
from trioflux.server.worker import current_worker
from trioflux.session.reader import Reader
from trioflux.web.http.body_budget import UNCOUNTED_BODY_BYTES, BodyBudget
from trioflux.web.service import Service

ASGIApp = Callable[[Any, Any, Any], Awaitable[None]]

_current_context: ContextVar["RequestContext"] = ContextVar("request_context")
get_request_context = _current_context.get


class RequestContext:
    """Per-request state. Access control calls `set_service` and `set_user` before any view."""

    service: Service
    max_body_bytes: float = inf
    identity: User | None = None
    user: str | None = None
    claims: Mapping[str, Any] | None = None
    """The verified claims about `user`, or None without authentication."""
    access_token: str | None = None
    """The bearer token of an authenticated request."""
    body_error: Unavailable | None = None
    """Set once the body has been refused for lack of budget, and so is incomplete."""
    _body: Body | None = None
    _body_budget: BodyBudget | None = None
    _reserved_bytes = 0

    def __init__(self) -> None:
        self.cancel_scope = trio.CancelScope()
        self.exit_stack: list[AbstractAsyncContextManager[Any]] = []
        self._connection = current_connection.get()

    @property
    def runtime(self) -> Runtime:
        """The service's runtime."""
        return self.service.runtime

    def set_service(self, service: Service, body: Body) -> None:
        """Apply the limits of `service` to this request's `body`."""
        self._body = body
        self.service, self._body_budget = service, service.body_budget
        self.max_body_bytes = service.settings.max_body_bytes

    def set_user(self, identity: User, access_token: str | None = None) -> None:
        """Attribute the request, and what has arrived of its body, to `identity`."""
        byte_count = self._reserved_bytes
        self.release_body()
        self.identity, self.user = identity, identity.name
        self.claims, self.access_token = identity.claims, access_token
        self.reserve_body(byte_count)

    def reserve_body(self, byte_count: int) -> None:
        """Grow the body's reservation to `byte_count` bytes, or else set `body_error`."""
        if self._body_budget and byte_count > max(self._reserved_bytes, UNCOUNTED_BODY_BYTES):
            try:
                self._body_budget.reserve(self.user, byte_count - self._reserved_bytes)
                self._reserved_bytes = byte_count
            except Unavailable as error:
                self.body_error = error.with_traceback(None)

    def release_body(self) -> None:
        """Return the body's reservation to the budget."""
        if self._body_budget and self._reserved_bytes:
            self._body_budget.release(self.user, self._reserved_bytes)
            self._reserved_bytes = 0

    def discard_body(self) -> None:
        """Free the unread bytes now: a request is cyclic garbage, which is collected late."""
        if self._body:
            self._body.clear()
        self.release_body()

    def session(self, session_id: str) -> Session:
        """Return the handle of `session_id`, restricted to the request's user."""
        return self.runtime.session(session_id, user=self.user)

    async def open_reader(self, reader_manager: AbstractAsyncContextManager[Reader]) -> Reader:
        """Enter `reader_manager`, such as `session.stream(…)`, and return its reader.

        It is exited when the response ends or the client disconnects.
        """
        reader = await reader_manager.__aenter__()
        self.exit_stack.append(reader_manager)
        reader.abort_response = self.abort_response
        return reader

    def abort_response(self) -> None:
        """Abort the response, so that no client can mistake it for a complete one."""
        self.cancel_scope.cancel()
        if self._connection:
            self._connection.abort_response()


class RequestContextMiddleware:
    """Creates and cleans up each `RequestContext`. Quart has no hook that always runs last."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, partial(_send_lifespan_event, send))
        _current_context.set(context := RequestContext())
        if not (isinstance(receive, ReceiveQueue) and receive.has_complete_request):
            receive = _limit_body(receive, context)
        try:
            with context.cancel_scope:
                await self._app(scope, receive, send)
        finally:
            context.discard_body()
            while context.exit_stack:
                await context.exit_stack.pop().__aexit__(None, None, None)


async def _send_lifespan_event(send: Callable[[Any], Awaitable[None]], message: Any) -> None:
    """The shutdown event follows the app's last `after_serving` hook, so an exit skips none."""
    if message["type"].startswith("lifespan.shutdown.") and (worker := current_worker.get()):
        worker.force_exit_if_blocked()
    await send(message)


def _limit_body(
    receive: Callable[[], Awaitable[Any]], context: RequestContext
) -> Callable[[], Awaitable[Any]]:
    """Wrap `receive` to truncate a body that is too large or over budget, which Quart buffers."""
    received_bytes, is_truncated = 0, False

    async def receive_limited() -> Any:
        nonlocal received_bytes, is_truncated
        while "body" in (message := await receive()) and is_truncated:
            pass
        if "body" in message:
            received_bytes += len(message["body"])
            context.reserve_body(int(min(received_bytes, context.max_body_bytes)))
            if is_truncated := bool(context.body_error) or received_bytes > context.max_body_bytes:
                return message | {"more_body": False}
        return message

    return receive_limited
