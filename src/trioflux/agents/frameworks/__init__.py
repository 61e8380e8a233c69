"""Adapters that serve other frameworks' agents. Each imports its framework only when called."""

from collections.abc import Callable, Mapping
from typing import Any

from trioflux.agents.asyncio.bridge import asyncio_agent
from trioflux.session.turn import Agent, Turn

__all__ = ["from_langgraph", "from_pydantic_ai"]


def from_langgraph(
    graph: Any, *, options: Callable[[Turn], Mapping[str, Any]] | None = None
) -> Agent:
    """Return an agent that runs a LangGraph graph on the session's history.

    Args:
        graph: A compiled graph whose state has the key `messages`. Its checkpointer is not used.
        options: Returns keywords of `graph.astream` for a turn, such as `context` or `config`.

    Raises:
        ConfigError: `graph` is not compiled, or its state has no `messages`.
    """
    from trioflux.agents.frameworks.langgraph import LangGraphAgent

    return asyncio_agent(LangGraphAgent(graph, options))


def from_pydantic_ai(
    assistant: Any, *, options: Callable[[Turn], Mapping[str, Any]] | None = None
) -> Agent:
    """Return an agent that runs a Pydantic AI agent on the session's history.

    Args:
        assistant: A `pydantic_ai.Agent`.
        options: Returns keywords of `assistant.iter` for a turn, such as `deps` or `usage_limits`.

    Raises:
        ConfigError: `assistant` is not a Pydantic AI agent.
    """
    from trioflux.agents.frameworks.pydantic_ai import PydanticAiAgent

    return asyncio_agent(PydanticAiAgent(assistant, options))
