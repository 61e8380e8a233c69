"""Access checks that run before every route: peer address, host, origin, then user."""

import inspect
import ipaddress
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

from quart import Request, Response, current_app

from trioflux.core.errors import Forbidden, Unauthorized
from trioflux.core.identity import User
from trioflux.web.auth import get_bearer_token
from trioflux.web.http.forwarding import get_forwarded_addresses
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import get_current_request
from trioflux.web.service import Service
from trioflux.web.settings import Settings

View = TypeVar("View", bound=Callable[..., Any])

_MAX_USER_LENGTH = 1000


def mark_public(view: View) -> View:
    """Mark `view` as needing no authentication, and return it. The other checks still apply."""
    view.trioflux_public = True  # type: ignore[attr-defined]
    return view


async def authorize_request(service: Service) -> Response | None:
    """Check the current request against the settings of `service`, and record its user.

    Returns:
        The response to a CORS preflight, or None if the request may proceed to its view.

    Raises:
        Forbidden: The peer address, host or origin is not allowed.
        Unauthorized: Authentication failed.
    """
    request, context, settings = get_current_request(), get_request_context(), service.settings
    context.set_service(service, request.body)
    host = request.headers.get("Host", "").lower()
    if service.authenticate is None:
        _require_local(request, host, settings)
    origin = request.headers.get("Origin")
    if origin is not None and not _is_allowed_origin(origin, settings):
        if not host or origin.lower().partition("://")[2] != host:
            raise Forbidden(f"the origin {origin!r} is not allowed: see --allow-origin")
    elif origin and request.method == "OPTIONS":
        return _build_preflight_response(request)
    if service.authenticate and not _is_public(request):
        user = service.authenticate(request)
        if inspect.isawaitable(user):
            user = await user
        if isinstance(user, str):
            user = User(user)
        if not (isinstance(user, User) and _is_valid_user_name(user.name)):
            raise Unauthorized("authentication returned no valid user name")
        context.set_user(user, get_bearer_token(request))
    return None


def require_scope(scope: str) -> None:
    """Raise `Forbidden` if authentication is on and the request's user lacks `scope`."""
    context = get_request_context()
    if context.service.authenticate and not (
        context.identity and context.identity.has_scope(scope)
    ):
        raise Forbidden(f"this route needs the scope {scope}: see `trioflux token --scope`")


def add_cors_headers(settings: Settings, response: Response) -> Response:
    """Return `response`, with CORS headers if `settings` allows the request's origin."""
    response.vary.add("Origin")
    origin = get_current_request().headers.get("Origin")
    if origin and _is_allowed_origin(origin, settings):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = ", ".join(response.headers.keys())
        if origin.lower() in settings.allow_origin:  # the wildcard never allows credentials
            response.headers["Access-Control-Allow-Credentials"] = "true"
    return response


@lru_cache(256)
def is_loopback(name: str) -> bool:
    """Return whether `name`, an IP address or a host name, refers to this machine."""
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _require_local(request: Request, host: str, settings: Settings) -> None:
    if not settings.allow_unauthenticated_network and (cause := _find_remote_cause(request)):
        raise Forbidden(
            f"this server has no authentication, so it serves only local clients, and {cause}:"
            " set TRIOFLUX_JWT_SECRET, or --allow-unauthenticated-network"
        )
    # Any other host name could come from a DNS rebinding attack.
    name = _parse_host_name(host)
    if not is_loopback(name) and not {"*", name, host}.intersection(settings.allow_host):
        raise Forbidden(f"the host {name!r} is not allowed: see --allow-host")


def _find_remote_cause(request: Request) -> str | None:
    """Return why `request` may come from another machine, or None if nothing suggests that."""
    peer = request.scope.get("client")  # None on a Unix socket
    if peer and not is_loopback(peer[0]):
        return "the request came from a remote address"
    # Every address counts, because a client can prepend a forged address to the proxy's.
    for address in get_forwarded_addresses(request):
        if not (is_loopback(address) or is_loopback(_parse_host_name(address))):
            return "a proxy forwarded the request for a remote address"
    if request.http_version == "1.0":
        return "an HTTP/1.0 request usually comes through a proxy"
    return None


def _is_valid_user_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= _MAX_USER_LENGTH and name.isprintable()


@lru_cache(256)
def _parse_host_name(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return host


def _is_allowed_origin(origin: str, settings: Settings) -> bool:
    return origin.lower() in settings.allow_origin or "*" in settings.allow_origin


def _is_public(request: Request) -> bool:
    view = current_app.view_functions.get(request.endpoint or "")
    return getattr(view, "trioflux_public", False)


def _build_preflight_response(request: Request) -> Response:
    requested_headers = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, PATCH, DELETE",
        "Access-Control-Allow-Headers": requested_headers
        or "Authorization, Content-Type, Last-Event-ID",
        "Access-Control-Max-Age": "7200",
    }
    return current_app.response_class(b"", 204, headers)
