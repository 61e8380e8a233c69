"""`GET /me`."""

from quart import Blueprint, Response

from trioflux.web.http.operations import describe_operation
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.responses import build_json_response
from trioflux.web.protocols.native.schemas import UserReply

identity = Blueprint("identity", __name__)


@identity.get("/me", strict_slashes=False)
@describe_operation(response=UserReply)
async def get_user() -> Response:
    """Return the name of the authenticated user."""
    response = build_json_response(UserReply(get_request_context().user))
    response.cache_control.no_store = True
    return response
