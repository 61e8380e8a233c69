"""An agent's optional attributes."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast

import attrs

from trioflux.core.errors import ConfigError
from trioflux.tasks.resources import Resources

A = TypeVar("A", bound=Callable[..., Awaitable[None]])


@attrs.frozen
class AgentAttributes:
    prepare: Callable[[Resources], Awaitable[None]] | None = None
    """Called once at start-up."""
    check_arguments: Callable[[str, dict[str, Any]], object] | None = None
    """Raises `InvalidRequest` if a tool could not be called with a decision's `modified_args`."""
    sampling_fields: Collection[str] = frozenset()
    """The keys of `turn.sampling` that the agent honours."""
    resumable: bool = False
    """Whether it may be called again for the same turn, after a crash or a handover."""


def get_agent_attributes(agent: object) -> AgentAttributes:
    """Read the attributes of `agent`, and of what it wraps by `partial` or `__wrapped__`."""
    found: dict[str, Any] = {}
    current: Any = agent
    while current is not None:
        for name in attrs.fields_dict(AgentAttributes).keys() - found.keys():
            if (value := getattr(current, name, None)) is not None:
                found[name] = value
        is_partial = isinstance(current, partial)
        current = current.func if is_partial else getattr(current, "__wrapped__", None)
    return AgentAttributes(**found)


def resumable(agent: A) -> A:
    """Return `agent` marked so that its turns continue after a crash or a deploy.

    It is then called again from the top. A finished `turn.run_step` or `model.stream` returns its
    stored result, and any other output must repeat what was already sent.

    Raises `ConfigError` if `agent` is not callable.
    """
    if not callable(agent):
        raise ConfigError(f"@trioflux.resumable takes an agent, not {agent!r}")

    async def run_agent(*arguments: Any, **keywords: Any) -> None:
        await agent(*arguments, **keywords)

    update_wrapper(run_agent, agent, updated=())
    vars(run_agent)["resumable"] = True
    return cast(A, run_agent)
