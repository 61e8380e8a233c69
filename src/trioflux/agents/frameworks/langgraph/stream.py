"""Recording what a graph streams in a turn."""

from collections.abc import Collection
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt
from pydantic_core import to_jsonable_python

from trioflux.agents.frameworks.langgraph.messages import MESSAGE_FIELDS, MESSAGE_KEY
from trioflux.agents.frameworks.turns import (
    find_open_call,
    has_steering_message,
    record_finish_reason,
)
from trioflux.core.messages import ToolCall, Usage
from trioflux.session.turn import Turn


class RunObserver(BaseCallbackHandler):
    """Meters every model call of `turn`, and records which tool call raised each interrupt."""

    run_inline = True

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._usages: dict[UUID, Usage] = {}
        self._interrupts: list[tuple[Interrupt, str | None]] = []

    def on_chat_model_start(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._usages[run_id] = self._turn.meter()

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        message = getattr(response.generations[0][0], "message", None)
        if (counts := getattr(message, "usage_metadata", None)) and run_id in self._usages:
            usage = self._usages.pop(run_id)
            usage.input_tokens, usage.output_tokens = (
                counts["input_tokens"],
                counts["output_tokens"],
            )
            usage.cached_input_tokens = counts.get("input_token_details", {}).get("cache_read")
            usage.reasoning_tokens = counts.get("output_token_details", {}).get("reasoning")
            usage.complete = True

    def on_tool_error(self, error: BaseException, **fields: Any) -> None:
        if isinstance(error, GraphInterrupt):
            self._interrupts += [(item, fields.get("tool_call_id")) for item in error.args[0]]

    def find_call_id(self, interrupt: Interrupt) -> str | None:
        """Return the id of the tool call that raised `interrupt`, or None if a node did."""
        return next((call_id for item, call_id in self._interrupts if item == interrupt), None)


class StreamRecorder:
    """Turns the stream modes `messages` and `updates` into frames and steps.

    Args:
        turn: The turn to record in.
        tool_nodes: The names of the graph's tool nodes. Model output inside them is not recorded.
        known_ids: The ids of the messages that the graph's state starts with.
    """

    def __init__(self, turn: Turn, tool_nodes: Collection[str], known_ids: set[str | None]) -> None:
        self.is_steered = False
        self._turn = turn
        self._tool_nodes = tool_nodes
        self._known_ids = known_ids - {None}
        self._text_message_ids: set[str | None] = set()  # of the current step

    async def record_message(self, namespace: tuple[str, ...], message: Any, node: str) -> None:
        """Record a token, or a message that `node` returned, in the subgraph `namespace`."""
        if not isinstance(message, AIMessage) or message.id in self._known_ids:
            return
        if node in self._tool_nodes or self._is_inside_tool(namespace):
            return
        for block in message.content_blocks:
            if block["type"] == "reasoning" and block.get("reasoning"):
                await self._turn.emit_reasoning(block["reasoning"])
            elif block["type"] == "text" and block["text"]:
                if message.id not in self._text_message_ids:
                    if self._text_message_ids:
                        await self._turn.emit("\n\n")
                    self._text_message_ids.add(message.id)
                await self._turn.emit(block["text"])

    async def record_update(self, namespace: tuple[str, ...], update: Any) -> None:
        """Record the tool calls and results in `update`, a node's change to the state."""
        if isinstance(update, list | tuple):
            for item in update:
                await self.record_update(namespace, item)
        elif isinstance(update, dict):
            for value in update.values():
                await self.record_update(namespace, value)
        elif isinstance(update, AIMessage | ToolMessage) and not self._is_inside_tool(namespace):
            await self._record_finished_message(update)

    async def close_open_calls(self) -> None:
        """Give a result to each call that the graph has left unanswered."""
        for call in self._turn.open_calls:
            await self._turn.add_result(call, "The graph recorded no result.", status="unknown")

    async def _record_finished_message(self, message: AIMessage | ToolMessage) -> None:
        turn = self._turn
        if message.id in self._known_ids:  # a subgraph's update repeats its whole state
            return
        self._known_ids |= {message.id} - {None}
        if isinstance(message, ToolMessage):
            if call := find_open_call(turn, message.tool_call_id):
                result = to_jsonable_python(message.content, fallback=str)
                await turn.add_result(call, result, is_error=message.status == "error")
                self.is_steered = has_steering_message(turn)
            return
        metadata = message.response_metadata
        record_finish_reason(turn, metadata.get("finish_reason") or metadata.get("stop_reason"))
        calls = [ToolCall(str(c["id"]), c["name"], c["args"]) for c in message.tool_calls]
        if calls and not any(find_open_call(turn, call.id) for call in calls):
            await self.close_open_calls()
            fields = message.model_dump(mode="json", include=MESSAGE_FIELDS)
            await turn.end_step(calls, {MESSAGE_KEY: fields})
            self._text_message_ids.clear()

    def _is_inside_tool(self, namespace: tuple[str, ...]) -> bool:
        return any(part.partition(":")[0] in self._tool_nodes for part in namespace)
