"""Runs a LangGraph graph, with its interrupts as approvals."""

from trioflux.agents.frameworks.langgraph.agent import LangGraphAgent

__all__ = ["LangGraphAgent"]
