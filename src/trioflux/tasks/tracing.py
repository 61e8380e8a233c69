"""OpenTelemetry spans, where that package is installed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec

Attributes = dict[str, str | int]

_INSTALLED = bool(find_spec("opentelemetry") and find_spec("opentelemetry.trace"))


def span(
    name: str, attributes: Attributes, *, is_client: bool = False
) -> AbstractContextManager[Attributes]:
    """Trace a block. What the block adds to the yielded attributes is recorded at its end."""
    return _span(name, attributes, is_client) if _INSTALLED else nullcontext(attributes)


@contextmanager
def _span(name: str, attributes: Attributes, is_client: bool) -> Iterator[Attributes]:
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):  # nothing would be recorded
        yield attributes
        return
    # An exception's text can quote a message, so only its type is recorded.
    with provider.get_tracer("trioflux").start_as_current_span(
        name,
        kind=trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL,
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        try:
            yield attributes
        except Exception as error:
            attributes["error.type"] = type(error).__name__
            raise
        finally:
            current.set_attributes(attributes)
            if "error.type" in attributes:
                current.set_status(trace.StatusCode.ERROR)
