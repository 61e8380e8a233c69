"""Looking inside the exception groups that nurseries raise."""

from collections.abc import Iterator
from contextlib import contextmanager


def flatten_exception_group(error: BaseException) -> list[BaseException]:
    """Return the exceptions in `error` that are not groups; `[error]` if it is not a group."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for nested in error.exceptions for leaf in flatten_exception_group(nested)]
    return [error]


def unwrap_exception_group(error: BaseException) -> BaseException:
    """Return the only exception in `error`, or `error` itself if it holds several."""
    leaves = flatten_exception_group(error)
    return leaves[0] if len(leaves) == 1 else error


@contextmanager
def raise_lone_exception() -> Iterator[None]:
    """Raise a group that holds one exception as that exception, so a plain `except` catches it."""
    try:
        yield
    except BaseExceptionGroup as group:
        error = unwrap_exception_group(group)
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context  # raising it here made the group its context
