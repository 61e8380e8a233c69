"""The errors of encoding and decoding records, for stores that run in a server."""

from collections.abc import Callable
from typing import Any, TypeVar

from trioflux.core.errors import StoreError

T = TypeVar("T")

ENCODING_ERRORS = (TypeError, ValueError, OverflowError, RecursionError)


def build_encoding_error(cause: Exception) -> StoreError:
    """Return the error for one of `ENCODING_ERRORS`, such as that of a lone surrogate."""
    return StoreError(f"the store cannot encode a value: {cause}")


def decode_record(decode: Callable[..., T], *encoded: Any) -> T:
    """Return `decode(*encoded)`. Raises `StoreError` if the stored value is damaged."""
    try:
        return decode(*encoded)
    except (TypeError, ValueError) as error:
        raise StoreError(f"the store holds a damaged record: {error}") from error
