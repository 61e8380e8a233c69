"""The `trioflux` command, instrumented to log each agent exit and each turn's nursery exit."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from unittest.mock import patch

import trio

import trioflux
from bench.peers import event_log
from trioflux.cli import main
from trioflux.cli.agent_options import build_agent


class InstrumentedAgent:
    """Wraps an agent to log its exit, and optionally calls it from inside nested tool tasks."""

    def __init__(self, agent: trioflux.Agent) -> None:
        target = os.environ["BENCH_AGENT"]
        self.__wrapped__ = build_agent(target) if target else agent
        self._prompts: dict[tuple[str, str], str] = {}

    async def __call__(self, turn: trioflux.Turn) -> None:
        self._prompts[turn.session_id, turn.id] = turn.content
        with event_log.record_span("agent", turn.content):
            if event_log.TOOL_PROMPT in turn.content:
                await self._run_tool(turn, event_log.TOOL_DEPTH, calls_model=True)
            else:
                await self.__wrapped__(turn)

    def record_turn_closed(self, report: trioflux.TurnReport) -> None:
        if prompt := self._prompts.pop((report.session_id, report.turn_id), None):
            event_log.record_event("turn closed", prompt)

    async def _run_tool(self, turn: trioflux.Turn, depth: int, calls_model: bool) -> None:
        with event_log.record_span("tool", turn.content):
            if not depth:
                return await (self.__wrapped__(turn) if calls_model else trio.sleep_forever())
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._run_tool, turn, depth - 1, False)
                nursery.start_soon(self._run_tool, turn, depth - 1, calls_model)


@asynccontextmanager
async def open_instrumented_runtime(
    agent: trioflux.Agent, **options: Any
) -> AsyncIterator[trioflux.Runtime]:
    event_log.install_report_handler(lambda: trio.lowlevel.current_statistics().tasks_living)
    async with trioflux.open_runtime(wrapper := InstrumentedAgent(agent), **options) as runtime:
        runtime.add_listener(wrapper.record_turn_closed)
        yield runtime


if __name__ == "__main__":
    # Run the real command, so that stop latency includes everything that it configures.
    with patch("trioflux.web.service.open_runtime", open_instrumented_runtime):
        main()
