"""The run of a graph in a turn: its input, its interrupts, and resuming it after a decision."""

from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any

import attrs
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt
from pydantic_core import to_jsonable_python

from trioflux.agents.frameworks.langgraph.checkpoints import export_checkpoints, import_checkpoints
from trioflux.agents.frameworks.langgraph.messages import QUESTION_ID_PREFIX, convert_history
from trioflux.agents.frameworks.langgraph.stream import RunObserver, StreamRecorder
from trioflux.agents.frameworks.turns import find_open_call, mark_open_calls_on_error
from trioflux.core.errors import ConfigError, TurnError
from trioflux.core.interrupts import Decision
from trioflux.core.messages import RESULT_TEXTS, ToolCall
from trioflux.core.requests import generate_id
from trioflux.session.turn import Turn

# In `turn.state`: the `_Question` that the graph waits on.
_QUESTION_KEY = "_langgraph"


@attrs.define
class _Question:
    """One interrupt of the graph, which is resumed once each of `call_ids` has a decision."""

    checkpoints: str
    interrupt_id: str | None  # None for a breakpoint, such as `interrupt_before`
    call_ids: list[str]
    is_middleware: bool
    # In the format of LangChain's HumanInTheLoopMiddleware.
    decisions: list[dict[str, Any]] = attrs.Factory(list)

    @property
    def is_approved(self) -> bool:
        return all(decision["type"] != "reject" for decision in self.decisions)

    def add_decision(self, decision: Decision) -> None:
        if not decision.approved:
            message = " ".join(filter(None, [RESULT_TEXTS["rejected"], decision.reason]))
            self.decisions.append({"type": "reject", "message": message})
        elif decision.arguments == decision.call.arguments:
            self.decisions.append({"type": "approve"})
        elif self.is_middleware or decision.call.id.startswith(QUESTION_ID_PREFIX):
            action = {"name": decision.call.name, "args": decision.arguments}
            self.decisions.append({"type": "edit", "edited_action": action})
        else:
            raise TurnError("this graph cannot apply modified_args, so the call was not run")

    def build_resume_value(self) -> Any:
        if self.is_middleware:
            return {"decisions": self.decisions}
        action = self.decisions[0].get("edited_action")
        return action["args"].get("value", action["args"]) if action else self.is_approved


class LangGraphAgent:
    """The asyncio agent behind `from_langgraph`."""

    def __init__(self, graph: Any, options: Callable[[Turn], Mapping[str, Any]] | None) -> None:
        if not isinstance(graph, Pregel):
            raise ConfigError(f"from_langgraph expects the result of compile(), not {graph!r}")
        if "messages" not in graph.channels:
            raise ConfigError("from_langgraph needs a graph whose state has the key `messages`")
        self._graph = graph
        self._get_options = options
        graphs = [graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))]
        self._tool_nodes = {
            name
            for each_graph in graphs
            for name, node in getattr(each_graph, "nodes", {}).items()
            if isinstance(node.bound, ToolNode)
        }

    async def __call__(self, turn: Turn) -> None:
        stored, question = turn.state.pop(_QUESTION_KEY, None), None
        if stored and turn.decision:  # a new message discards the interrupted run
            question = _Question(**stored)
            question.add_decision(turn.decision)
            await _ask_next_decision(turn, question)
            await _start_approved_calls(turn, question)
            if question.interrupt_id is None and not question.is_approved:
                if question.call_ids[0].startswith(QUESTION_ID_PREFIX):
                    return
                question = None  # resuming a breakpoint would run the rejected call
        while not await self._run_graph(turn, question):
            question = None

    async def _run_graph(self, turn: Turn, question: _Question | None) -> bool:
        """Resume from `question`, or start from the history. Return False if steered."""
        saver, observer = InMemorySaver(), RunObserver(turn)
        graph = self._graph.copy({"checkpointer": saver})
        options = dict(self._get_options(turn)) if self._get_options else {}
        thread: Any = {"configurable": {"thread_id": turn.session_id}}
        config = merge_configs(options.pop("config", None), thread, {"callbacks": [observer]})
        graph_input: Any = None
        if question:
            import_checkpoints(saver, question.checkpoints)
            messages = (await graph.aget_state(thread)).values["messages"]
            if question.interrupt_id:
                graph_input = Command(resume={question.interrupt_id: question.build_resume_value()})
        else:
            graph_input = {"messages": (messages := await convert_history(turn))}
        known_ids = {getattr(message, "id", None) for message in messages}
        recorder = StreamRecorder(turn, self._tool_nodes, known_ids)
        stream: Any = graph.astream(
            graph_input,
            config,
            stream_mode=["messages", "updates"],
            subgraphs=True,
            durability="exit",
            **options,
        )
        with mark_open_calls_on_error(turn):
            async with aclosing(stream):
                async for namespace, mode, data in stream:
                    if mode == "messages":
                        await recorder.record_message(namespace, data[0], data[1]["langgraph_node"])
                    else:
                        await recorder.record_update(namespace, data)
                    if recorder.is_steered:
                        return False
        if (snapshot := await graph.aget_state(thread)).next or snapshot.interrupts:
            interrupt = snapshot.interrupts[0] if snapshot.interrupts else None
            await _ask_next_decision(turn, await _open_question(turn, saver, observer, interrupt))
        await recorder.close_open_calls()
        return True


async def _open_question(
    turn: Turn, saver: InMemorySaver, observer: RunObserver, interrupt: Interrupt | None
) -> _Question:
    value = to_jsonable_python(interrupt.value, fallback=str) if interrupt else None
    calls, is_middleware = list(turn.open_calls), False
    if interrupt and (call := find_open_call(turn, observer.find_call_id(interrupt))):
        calls = [call]
    elif reviewed_calls := _find_reviewed_calls(value, calls):
        calls, is_middleware = reviewed_calls, True
    if not calls:
        calls = [ToolCall(QUESTION_ID_PREFIX + generate_id(), "interrupt", {"value": value})]
        await turn.end_step(calls)
    elif value is not None and not is_middleware:
        await turn.emit_custom({"interrupt": value})
    call_ids = [call.id for call in calls]
    return _Question(export_checkpoints(saver), interrupt and interrupt.id, call_ids, is_middleware)


def _find_reviewed_calls(value: Any, open_calls: list[ToolCall]) -> list[ToolCall]:
    """Return the calls that `value` lists, if it comes from HumanInTheLoopMiddleware."""
    remaining, reviewed = list(open_calls), []
    for action in value.get("action_requests", ()) if isinstance(value, dict) else ():
        signature = action.get("name"), action.get("args")
        if not (call := next((c for c in remaining if (c.name, c.arguments) == signature), None)):
            return []
        remaining.remove(call)
        reviewed.append(call)
    return reviewed


async def _ask_next_decision(turn: Turn, question: _Question) -> None:
    """End the turn with an interrupt, unless every call of `question` has a decision."""
    for call_id in question.call_ids[len(question.decisions) :]:
        if call := find_open_call(turn, call_id):
            turn.state[_QUESTION_KEY] = attrs.asdict(question)
            await turn.interrupt(call)
        # The call has been closed, so nobody can approve it.
        question.decisions.append({"type": "reject", "message": RESULT_TEXTS["not_run"]})


async def _start_approved_calls(turn: Turn, question: _Question) -> None:
    for call in turn.open_calls:
        if call.id.startswith(QUESTION_ID_PREFIX):
            await turn.add_result(call, question.build_resume_value())
        elif question.interrupt_id is None and not question.is_approved:
            await turn.add_result(call, RESULT_TEXTS["not_run"], status="not_run")
        elif call.id in question.call_ids:
            await turn.start_call(call)
