"""The types that a view reads and returns, recorded for `/openapi.json`."""

from collections.abc import Callable
from typing import Any, TypeVar

import attrs

View = TypeVar("View", bound=Callable[..., Any])


@attrs.frozen(kw_only=True)
class Operation:
    """A view's contract.

    Attributes:
        body: The type of the JSON body, or `bytes` for a body of any media type.
        query: A `msgspec.Struct` of the query parameters.
        response: The type of the JSON response, or `bytes` for one of any media type.
        status: The status of a response with content.
        streams_events: Whether the response may be an event stream.
        has_no_content: Whether the status may be 204.
    """

    body: type | None = None
    query: type | None = None
    response: type | None = None
    status: int = 200
    streams_events: bool = False
    has_no_content: bool = False


OPERATIONS: dict[Callable[..., Any], Operation] = {}


def describe_operation(**fields: Any) -> Callable[[View], View]:
    """Return a decorator that records an `Operation` with `fields` for a view."""

    def record_operation(view: View) -> View:
        OPERATIONS[view] = Operation(**fields)
        return view

    return record_operation
