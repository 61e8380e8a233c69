"""What a request's headers reveal about reverse proxies between the client and this server."""

from quart import Request
from werkzeug.http import parse_options_header

_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP", "X-Forwarded-Proto", "Via")


def get_forwarded_addresses(request: Request) -> list[str]:
    """Return every client address that a proxy reported for `request`, possibly with a port.

    A `Forwarded` element without a `for` parameter gives `unknown`.
    """
    addresses = []
    for name, value in request.headers:
        if name.lower() in ("x-forwarded-for", "x-real-ip"):
            addresses += [address.strip() for address in value.split(",") if address.strip()]
        elif name.lower() == "forwarded":
            for element in value.split(","):
                addresses.append(parse_options_header(f"_;{element}")[1].get("for", "unknown"))
    return addresses


def is_proxied(request: Request) -> bool:
    """Return whether `request` has a proxy's headers, or uses HTTP/1.0 as stock nginx does."""
    return request.http_version == "1.0" or any(name in request.headers for name in _PROXY_HEADERS)
