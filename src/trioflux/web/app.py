"""The factories that assemble the routes into a blueprint or an app."""

import logging
from typing import Any

from quart import Blueprint, Response
from quart.blueprints import BlueprintSetupState
from quart_trio import QuartTrio

from trioflux.core.errors import ConfigError
from trioflux.server import fast_paths, worker
from trioflux.session.turn import Agent
from trioflux.web import access_control
from trioflux.web.auth import Authenticate
from trioflux.web.http.request_context import RequestContextMiddleware
from trioflux.web.http.responses import build_error_response
from trioflux.web.http.routing_errors import add_routing_error_hook
from trioflux.web.resource_metadata import add_metadata_challenge, resource_metadata
from trioflux.web.routes import ROUTE_BLUEPRINTS
from trioflux.web.service import Service
from trioflux.web.settings import read_options


class _ServiceApp(QuartTrio):
    """An app of `create_app`, whose own error handler covers every path."""


def create_blueprint(
    agent: Agent,
    *,
    name: str = "trioflux",
    authenticate: Authenticate | None = None,
    **options: Any,
) -> Blueprint:
    """Return the routes for a Quart-Trio app. The runtime opens when that app starts serving.

    Args:
        agent: The async callable that runs each turn.
        name: The name of the blueprint, and its key in `app.extensions`.
        authenticate: Takes the request, and returns a `User`, a user name, or None for a 401.
        **options: The service options of `trioflux serve`. An omitted option is read from its
            TRIOFLUX_* environment variable.

    Raises:
        ConfigError: An option is unknown or invalid.
    """
    service = Service(agent, *read_options(options), authenticate)
    worker.install_worker()
    blueprint = Blueprint(name, __name__)
    for routes in ROUTE_BLUEPRINTS:
        blueprint.register_blueprint(routes)
    if service.settings.jwks_url:
        blueprint.register_blueprint(resource_metadata)
        blueprint.after_request(add_metadata_challenge)
    blueprint.register_error_handler(Exception, build_error_response)

    @blueprint.before_request
    async def authorize_request() -> Response | None:
        return await access_control.authorize_request(service)

    async def add_cors_headers(response: Response) -> Response:
        return access_control.add_cors_headers(service.settings, response)

    if service.settings.allow_origin:
        blueprint.after_request(add_cors_headers)
    blueprint.record_once(lambda state: _attach_service(state, service))
    return blueprint


def create_app(
    agent: Agent, *, authenticate: Authenticate | None = None, **options: Any
) -> QuartTrio:
    """Return an ASGI app for `hypercorn -k trio`, with the defaults of `trioflux serve`.

    Args:
        agent: The async callable that runs each turn.
        authenticate: Takes the request, and returns a `User`, a user name, or None for a 401.
        **options: The service options of `trioflux serve`. An omitted option is read from its
            TRIOFLUX_* environment variable.

    Raises:
        ConfigError: An option is unknown or invalid.
    """
    app = _ServiceApp("trioflux.web", static_folder=None)
    app.asgi_http_class = fast_paths.FastHttpConnection
    app.register_blueprint(create_blueprint(agent, authenticate=authenticate, **options))
    app.config["MAX_CONTENT_LENGTH"] = app.extensions["trioflux"].settings.max_body_bytes
    app.register_error_handler(Exception, build_error_response)
    logger = logging.getLogger("trioflux")
    if not logger.hasHandlers():  # logging is not configured, so the service's log would be lost
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    return app


def _attach_service(state: BlueprintSetupState, service: Service) -> None:
    app = state.app
    if not isinstance(app, QuartTrio):
        raise ConfigError(
            "trioflux runs on Trio, so its blueprint needs a quart_trio.QuartTrio app"
        )
    if not any(isinstance(extension, Service) for extension in app.extensions.values()):
        app.asgi_app = RequestContextMiddleware(app.asgi_app)  # type: ignore[method-assign]
    app.extensions[state.name] = service
    if not isinstance(app, _ServiceApp):
        full_name = f"{state.name_prefix}.{state.name}".lstrip(".")
        add_routing_error_hook(app, full_name, state.url_prefix or "")

    @app.before_serving
    async def start_service() -> None:
        try:
            await app.nursery.start(service.run)
        except ConfigError as error:
            if active_worker := worker.current_worker.get():
                await active_worker.abort_startup(error)
            raise

    app.after_serving(service.close)
