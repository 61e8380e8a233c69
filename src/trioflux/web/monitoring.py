"""The routes `/healthz` and `/metrics`."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from quart import Blueprint, Response
from quart_trio.wrappers import TrioResponse

from trioflux.web.access_control import mark_public, require_scope
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.responses import build_json_response

monitoring = Blueprint("status", __name__)


@monitoring.get("/healthz", strict_slashes=False)
@mark_public
async def get_health() -> Response:
    """Respond with 200 if the runtime can run turns, and otherwise with 503."""
    await get_request_context().runtime.check_health()
    return build_json_response({"status": "ok"})


@monitoring.get("/metrics", strict_slashes=False)
async def get_metrics() -> Response:
    """Respond with the metrics in Prometheus text format."""
    require_scope("metrics")
    text = generate_latest(get_request_context().service.metrics.registry)
    return TrioResponse(text, content_type=CONTENT_TYPE_LATEST)
