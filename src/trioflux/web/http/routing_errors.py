"""Typed 404 and 405 replies for a blueprint's paths, which Quart attributes to no blueprint."""

from quart import Quart, Response
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import Rule

from trioflux.web.http.requests import get_current_request
from trioflux.web.http.responses import build_error_response


def add_routing_error_hook(app: Quart, blueprint_name: str, url_prefix: str) -> None:
    """Make `app` answer in JSON when routing fails on a path of the blueprint.

    Errors on every other path are left to the app's own handlers.
    """
    url_prefix = url_prefix.rstrip("/")

    def is_blueprint_rule(rule: Rule) -> bool:
        return str(rule.endpoint).startswith(f"{blueprint_name}.")

    def is_blueprint_path(path: str) -> bool:
        """Return whether `path` is below a blueprint route, or a prefix that no other uses."""
        rules = list(app.url_map.iter_rules())
        roots = {
            rule.rule.partition("<")[0].rstrip("/") for rule in filter(is_blueprint_rule, rules)
        }
        is_prefix_shared = not url_prefix or any(
            _is_below(rule.rule, url_prefix) and not is_blueprint_rule(rule) for rule in rules
        )
        if is_prefix_shared:
            roots.discard(url_prefix)
        return any(_is_below(path, root) for root in roots)

    @app.before_request
    async def handle_routing_error() -> Response | None:
        request = get_current_request()
        error = request.routing_exception
        if isinstance(error, MethodNotAllowed) and (adapter := app.create_url_adapter(request)):
            methods = error.valid_methods or ()
            if all(is_blueprint_rule(adapter.match(None, method, True)[0]) for method in methods):
                return await build_error_response(error)
        elif isinstance(error, NotFound) and is_blueprint_path(request.path):
            return await build_error_response(error)
        return None


def _is_below(path: str, root: str) -> bool:
    return f"{path}/".startswith(f"{root}/")
