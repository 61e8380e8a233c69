"""Objects that agents share between turns, such as connection pools."""

import logging
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import copy_context
from functools import partial
from types import CellType, FunctionType
from typing import Any, TypeVar, cast

import attrs
import trio

T = TypeVar("T")
Opener = Callable[[], AbstractAsyncContextManager[T]]

MAX_RESOURCES = 1024

logger = logging.getLogger("trioflux")


@attrs.frozen
class _OpenerKey:
    code: Hashable
    # Compared but not hashed, so the values may be mutable.
    bound_values: tuple[Any, ...] = attrs.field(hash=False)


def get_resource_key(opener: Callable[..., Any]) -> Hashable:
    """Return a key that is equal for openers that run the same code on the same values.

    A `partial` or a lambda is a new object in each turn, and itself compares by identity.
    """
    if isinstance(opener, partial):
        return _OpenerKey(get_resource_key(opener.func), (opener.args, opener.keywords))
    if isinstance(opener, FunctionType):
        captured = [_get_cell_key(cell) for cell in opener.__closure__ or ()]
        defaults = opener.__defaults__, opener.__kwdefaults__
        return _OpenerKey((opener.__code__, id(opener.__globals__)), (*defaults, captured))
    return opener


def _get_cell_key(cell: CellType) -> object:
    """Two closures that each have their own mutable state are different openers."""
    try:
        value = cell.cell_contents
    except ValueError:  # the variable is not bound yet
        return None
    return (value,) if isinstance(value, Hashable) else id(value)


def require_capacity(open_count: int, opener: Opener[Any]) -> None:
    if open_count >= MAX_RESOURCES:
        raise RuntimeError(
            f"{MAX_RESOURCES} shared resources are open: does the opener {opener!r} capture a value"
            " that is new in each turn?"
        )


@attrs.define
class _Resource:
    opened: trio.Event = attrs.Factory(trio.Event)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    value: Any = None
    error: Exception | None = None


class Resources:
    """Opens each resource on first use, in a task of its own, and closes it with the runtime."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._resources: dict[Hashable, _Resource] = {}
        # An open resource keeps its key even if its opener rebinds a captured variable.
        self._keys: dict[Opener[Any], Hashable] = {}
        # A resource outlives the turn that opens it, so it must not see that turn's context.
        self._context = copy_context()
        self._closing = trio.Event()

    async def get(self, opener: Opener[T]) -> T:
        """Return the value of `async with opener()`, shared by all callers with an equal `opener`.

        Raises whatever opening it raises. The next call then opens it again, as it does a resource
        whose own tasks crash later.
        """
        key = self._keys.get(opener) or get_resource_key(opener)
        resource = self._resources.get(key)
        if resource is None:
            require_capacity(len(self._resources), opener)
            resource = self._resources[key] = _Resource()
            self._keys[opener] = key
            self._context.run(self._nursery.start_soon, self._hold_open, key, opener, resource)
        if not resource.opened.is_set():
            await resource.opened.wait()
        if resource.error is not None:
            raise resource.error
        return cast(T, resource.value)

    def close(self) -> None:
        self._closing.set()
        for resource in self._resources.values():
            if not resource.opened.is_set():
                resource.scope.cancel()

    async def _hold_open(self, key: Hashable, opener: Opener[Any], resource: _Resource) -> None:
        try:
            with resource.scope:
                async with opener() as resource.value:
                    resource.opened.set()
                    await self._closing.wait()
        except Exception as error:
            resource.error = error
            if resource.opened.is_set():
                logger.exception("a shared resource failed: %r", opener)
        finally:
            del self._resources[key], self._keys[opener]
            resource.opened.set()


@asynccontextmanager
async def open_resources() -> AsyncIterator[Resources]:
    async with trio.open_nursery() as nursery:
        resources = Resources(nursery)
        yield resources
        resources.close()
