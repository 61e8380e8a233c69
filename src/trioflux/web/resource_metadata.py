"""OAuth protected-resource metadata (RFC 9728), from which MCP clients find the token issuer."""

from urllib.parse import quote

from quart import Blueprint, Response

from trioflux.web.access_control import mark_public
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import get_current_request
from trioflux.web.http.responses import build_json_response

_MCP_PATH = "/mcp"
_METADATA_PATH = f"/.well-known/oauth-protected-resource{_MCP_PATH}"

resource_metadata = Blueprint("resource_metadata", __name__)


@resource_metadata.get(_METADATA_PATH, strict_slashes=False)
@mark_public
async def get_resource_metadata() -> Response:
    """Respond with the URL of `/mcp`, and the issuer of the tokens that it accepts."""
    return build_json_response(
        {
            "resource": _build_base_url(_METADATA_PATH) + _MCP_PATH,
            "authorization_servers": [get_request_context().service.settings.jwt_issuer],
            "bearer_methods_supported": ["header"],
        }
    )


async def add_metadata_challenge(response: Response) -> Response:
    """Return `response`, with the metadata's URL in its challenge if it is a 401 from `/mcp`."""
    if response.status_code == 401 and str(get_current_request().blueprint).endswith(".mcp"):
        url = _build_base_url(_MCP_PATH) + _METADATA_PATH
        response.headers["WWW-Authenticate"] = f'Bearer resource_metadata="{url}"'
    return response


def _build_base_url(route_path: str) -> str:
    """Return the URL that the client requested, without the suffix `route_path`."""
    request = get_current_request()
    is_forwarded_https = request.headers.get("X-Forwarded-Proto", "").lower().startswith("https")
    scheme = "https" if is_forwarded_https else request.scheme
    prefix = (request.root_path + request.path).rstrip("/").removesuffix(route_path)
    return quote(f"{scheme}://{request.headers.get('Host', '')}{prefix}", safe=":/[]")
