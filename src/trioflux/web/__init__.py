"""The HTTP service, on Quart-Trio and Hypercorn."""

from trioflux.core.identity import User
from trioflux.web.app import create_app, create_blueprint
from trioflux.web.asgi.app import create_asgi_app

__all__ = ["User", "create_app", "create_asgi_app", "create_blueprint"]
