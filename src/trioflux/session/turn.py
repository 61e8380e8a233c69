"""The agent's API: what it was asked, and the calls with which it answers."""

import copy
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any, NoReturn, Protocol, Self, TypeVar, get_args

import attrs
from trio.lowlevel import checkpoint_if_cancelled

from trioflux.core import frames
from trioflux.core.encoding import copy_json, encode_json, replace_surrogates
from trioflux.core.files import File
from trioflux.core.frames import Payload
from trioflux.core.interrupts import Decision, InterruptKind
from trioflux.core.journal.events import CALL_SCOPE_PREFIX, ROOT_SCOPE
from trioflux.core.messages import Message, ResultStatus, ToolCall, Usage
from trioflux.core.requests import validate_title
from trioflux.core.transcript import Checkpoint
from trioflux.session.agent import get_agent_attributes
from trioflux.session.steps.calls import CallTracker
from trioflux.session.steps.recorder import Recorder, Step
from trioflux.session.steps.turn_input import Channel, TurnInput
from trioflux.session.subagent import Subagent
from trioflux.tasks.resources import Resources

T = TypeVar("T")
Agent = Callable[["Turn"], Awaitable[None]]

_TEXT_TYPES = (frames.CONTENT, frames.REASONING)


class TurnPort(Protocol):
    """Carries a `Turn`'s calls to Trio, in order, from whichever event loop runs the agent."""

    def send(self, payloads: Sequence[Payload], scope: str) -> Awaitable[None]: ...

    def call(self, function: Callable[[], Awaitable[T]]) -> Awaitable[T]: ...

    def post(self, function: Callable[[], None]) -> None: ...


class _TrioPort:
    def __init__(self, recorder: Recorder) -> None:
        self.send: Callable[..., Awaitable[None]] = recorder.send

    def call(self, function: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return function()

    def post(self, function: Callable[[], None]) -> None:
        function()


class Turn:
    """One run of an agent. Every awaited call notices a stop, and waits for a slow reader.

    Attributes:
        id: The turn's id.
        session_id: The id of its session.
        attempt: 1, and one more each time that a resumable turn continues in a new process.
        user: The session's owner, or None without authentication.
        claims: The user's verified claims.
        access_token: The caller's bearer token. It is never stored, so it is None after a restart.
        content: The user's message. It is empty in a turn that a decision started.
        attachment_ids: The attachments of that message.
        context: Untrusted JSON that the caller sent with it, or None.
        client_tools: The `ClientTool`s that the caller runs.
        history: The messages before this turn.
        superseded_results: `(call, result)` for approved calls that ran before a rewind.
        decision: The answer to the previous turn's interrupt, if that started this turn.
        sampling: What the caller asked of the model, such as `temperature`.
        limits: The runtime's `Limits`.
        resources: Objects that turns share, such as connection pools.
        supports_interrupts: False if no session is kept, so that nobody could approve a call.
    """

    def __init__(self, recorder: Recorder, calls: CallTracker) -> None:
        turn_input, request = recorder.input, recorder.input.request
        assert turn_input.record.turn
        self.id = request.turn_id
        self.session_id = turn_input.record.id
        self.attempt = turn_input.record.turn.attempt_count
        self.user = turn_input.record.owner
        self.claims: Mapping[str, Any] = request.claims
        self.access_token = turn_input.access_token
        self.content = request.content
        self.attachment_ids = request.attachment_ids
        self.context = request.context
        self.client_tools = request.client_tools
        self.history = turn_input.history
        self.superseded_results = turn_input.superseded_results
        self.decision = _get_own_decision(turn_input)
        self.sampling: Mapping[str, Any] = request.sampling
        self.limits = turn_input.limits
        self.resources = turn_input.resources
        self.supports_interrupts = turn_input.supports_interrupts
        self._detach_seconds = request.detach_seconds
        self._input = turn_input
        self._recorder = recorder
        self._calls = calls
        self._get_scope = recorder.current_scope.get
        self._port: TurnPort = _TrioPort(recorder)

    @property
    def messages(self) -> list[Message]:
        """What to send to a model: the history, this turn's message and its finished steps."""
        return [*self.history, *self._calls.messages]

    @property
    def open_calls(self) -> tuple[ToolCall, ...]:
        """The recorded tool calls that have no result yet, including the previous turn's."""
        return self._calls.open_calls

    @property
    def state(self) -> dict[str, Any]:
        """The session's JSON state. It is stored with each step and at the turn's end.

        A rewind restores it. Clients do not see keys that begin with `_`.
        """
        return self._input.result.shared.state

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        items = dict(state)
        self.state.clear()
        self.state.update(items)

    @property
    def detach_seconds(self) -> float:
        """How long this attempt runs with no reader. Set it to `math.inf` for a long job."""
        return self.limits.detach_seconds if self._detach_seconds is None else self._detach_seconds

    @detach_seconds.setter
    def detach_seconds(self, seconds: float) -> None:
        if not (isinstance(seconds, int | float) and seconds >= 0):
            raise ValueError(f"detach_seconds must be a number, 0 or more, not {seconds!r}")
        self._detach_seconds = seconds
        self._port.post(partial(self._input.services.set_detach_seconds, seconds))

    @property
    def done_fields(self) -> dict[str, Any]:
        """More JSON fields for the `done` frame. `reason` counts only if the agent returns."""
        return self._input.result.done_fields

    @done_fields.setter
    def done_fields(self, fields: dict[str, Any]) -> None:
        self._input.result.done_fields = fields

    @property
    def usage(self) -> Usage:
        """The sum of the records that `meter` has returned, in all attempts and sub-agents."""
        return self._input.result.usage

    def meter(self) -> Usage:
        """Return a `Usage` to fill in for one model call. The terminal frame has their sum."""
        self._input.result.shared.usages.append(usage := Usage())
        return usage

    # Output

    def emit(self, text: str) -> Awaitable[None]:
        """Send `text` as one `content` frame. Raises `TypeError` if it is not a string."""
        return self._port.send((_encode_text(frames.CONTENT, text),), self._get_scope())

    def emit_reasoning(self, text: str) -> Awaitable[None]:
        """Send `text` as one `reasoning` frame. Raises `TypeError` if it is not a string."""
        return self._port.send((_encode_text(frames.REASONING, text),), self._get_scope())

    def emit_pieces(self, pieces: Iterable[tuple[bool, str]]) -> Awaitable[None]:
        """Send a frame for each `(is_reasoning, text)` in `pieces`, at the cost of one call."""
        payloads = [_encode_text(_TEXT_TYPES[is_reasoning], text) for is_reasoning, text in pieces]
        return self._port.send(payloads, self._get_scope())

    def emit_custom(self, payload: Any) -> Awaitable[None]:
        """Send `payload` as one `custom` frame, which the history does not keep.

        Raises `TypeError` if it is not JSON.
        """
        return self._port.send([(frames.CUSTOM, encode_json(payload))], self._get_scope())

    def emit_data(self, name: str, value: Any, id: str | None = None) -> Awaitable[None]:
        """Send the JSON `value` as a `data` frame called `name`, which the history keeps.

        It replaces an earlier value with the same `name` and `id`. Raises `ValueError` if an
        argument is invalid.
        """
        if not (isinstance(name, str) and name and isinstance(id, str | None)):
            raise ValueError(f"name and id must be text, not {name!r} and {id!r}")
        payload = copy_json("value", {"name": name, "id": id, "value": value})
        return self._port.send([(frames.DATA, encode_json(payload))], self._get_scope())

    def emit_source(self, url: str, title: str | None = None) -> Awaitable[None]:
        """Send a citation as a `source` frame, which the history keeps.

        Raises `ValueError` if `url` or `title` is not text.
        """
        if not (isinstance(url, str) and isinstance(title, str | None)):
            raise ValueError(f"url and title must be text, not {url!r} and {title!r}")
        payload = {"url": replace_surrogates(url), "title": title and replace_surrogates(title)}
        return self._port.send([(frames.SOURCE, encode_json(payload))], self._get_scope())

    # The session

    async def set_title(self, title: str) -> None:
        """Store `title` as the session's. Raises `InvalidRequest` if it is over 1000 characters."""
        update = partial(attrs.evolve, title=validate_title(title), is_title_set=True)
        checkpoint = Checkpoint(control_update=update)
        await self._port.call(partial(self._recorder.commit, checkpoint, saves_state=False))

    async def read_file(self, file_id: str) -> File:
        """Return an uploaded file. Raises `NotFound` unless the session's user owns it."""
        return await self._port.call(partial(self._input.services.read_file, file_id))

    # Steps

    async def run_step(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the JSON result of `function(*arguments)`, which is awaited if it is async.

        In a resumable turn the result is stored, with the changes to `state`, and a later attempt
        returns it without calling `function`. A step that a crash cuts off runs again.

        Raises `ValueError` if `name` was already used in this turn, or the result is not JSON.
        """
        recorder, is_outermost = self._recorder, self._get_scope() == ROOT_SCOPE
        step = Step(recorder, recorder.create_step_scope(name), self._port.call)
        await self._port.call(checkpoint_if_cancelled)
        if not step.is_finished:
            with recorder.enter_scope(step.scope):
                if inspect.isawaitable(result := function(*arguments)):
                    result = await result
            stored = copy_json(f"the result of the step {name!r}", result)
            await step.finish(stored)
            if not step.is_recorded and self.state:
                await self._port.call(partial(recorder.commit, Checkpoint()))
            step.result = copy.deepcopy(stored) if step.is_recorded else stored
        if is_outermost:
            await self._port.call(self._calls.join_steering)
        return step.result

    @asynccontextmanager
    async def open_model_step(self, key: str | None) -> AsyncIterator[Step]:
        """Yield the `Step` for one model call. `Model.stream` uses this.

        `key` identifies the prompt. With None the call answers the turn's own conversation, and
        queued steering messages join it first.
        """
        recorder = self._recorder
        scope = recorder.create_model_scope(key)
        if key is None and recorder.replay and recorder.replay.has_output(scope):
            recorder.replay.reveal_steering()
        elif key is None:
            await self._port.call(self._calls.join_steering)
        with recorder.enter_scope(scope):
            yield Step(recorder, scope, self._port.call)

    async def end_step(
        self,
        calls: Sequence[ToolCall] = (),
        provider_state: dict[str, Any] | None = None,
        *,
        defer: bool = False,
    ) -> None:
        """Close the assistant message that holds the text emitted since the last step.

        Each of `calls` gives a `turn.tool_call` frame. They are stored when this returns, so they
        may then be run; with `defer`, each only after `start_call`. `provider_state` is JSON that
        is kept with the message for the model.

        Raises `ValueError` if `calls` repeats an id, or an earlier call has no result.
        """
        await self._port.call(partial(self._calls.end_step, calls, provider_state, defer))

    # Tool calls

    def begin_call(self, call: ToolCall) -> None:
        """Record that `call` is about to run: if the turn ends first, its outcome is unknown.

        Raises `ValueError` if the call is deferred.
        """
        self._calls.begin_call(call)

    async def defer_call(self, call: ToolCall) -> None:
        """Store that `call` has not started, so that a crash leaves it as not run.

        It may then be run only after `start_call`.
        """
        await self._port.call(partial(self._calls.defer_call, call))

    async def start_call(self, call: ToolCall, *, idempotent: bool = False) -> None:
        """Like `begin_call`, but `call` may be deferred; then it is first stored as started.

        An `idempotent` call stays open for the next attempt if a crash cuts it off.
        """
        await self._port.call(partial(self._calls.start_call, call, idempotent))

    def open_call_scope(self, call: ToolCall) -> AbstractContextManager[None]:
        """Attribute the block's output to `call`, so that a later attempt need not repeat it."""
        return self._recorder.enter_scope(CALL_SCOPE_PREFIX + (call.idempotency_key or call.id))

    async def add_result(
        self,
        call: ToolCall,
        result: Any,
        *,
        is_error: bool = False,
        status: ResultStatus | None = None,
    ) -> None:
        """Store `result`, any JSON, for the open `call`, and send its `turn.tool_result` frame.

        `status` defaults to `error` or `ok`, by `is_error`. The result is kept even if the turn
        is stopped while this waits. Raises `ValueError` if the call is not open.
        """
        if status not in (None, *get_args(ResultStatus)):
            raise ValueError(f"status must be one of {get_args(ResultStatus)}, not {status!r}")
        status = status or ("error" if is_error else "ok")
        await self._port.call(partial(self._calls.add_result, call, result, status))

    async def interrupt(self, call: ToolCall, *, kind: InterruptKind = "approval") -> NoReturn:
        """End the turn by asking about the open `call`. The answer starts a new turn.

        `kind` is `approval`, or `client_tool` to have the client run the call. Raises `ValueError`
        if the call is not open.
        """
        if kind not in get_args(InterruptKind):
            raise ValueError(f"kind must be one of {get_args(InterruptKind)}, not {kind!r}")
        await self._port.call(partial(self._calls.interrupt, call, kind))

    async def run_subagent(self, call: ToolCall, agent: Agent, task: str) -> str:
        """Run `agent` on the message `task` for the open `call`, and return its final text.

        The child has its own history, and shares this turn's channel, wall clock, state and usage.
        Its frames arrive inside `subagent` frames.

        Raises:
            SubagentInterrupted: It waits for a decision. Pass `call` to `interrupt`, and call this
                again in the next turn.
            TurnError: It failed, or is nested deeper than `max_subagent_depth`.
            ValueError: The call is not open.
        """
        if (stored_call := self._input.transcript.open_calls.get(call.id)) is None:
            raise ValueError(f"tool call {call.id!r} is not open: record it with end_step first")
        is_resumable = get_agent_attributes(agent).resumable
        child = Subagent(self._recorder, self._calls, stored_call, is_resumable)
        return await child.run(replace_surrogates(task), partial(run_agent, agent))

    def is_subagent_waiting(self, call: ToolCall) -> bool:
        """Return whether the sub-agent of `call` has started, and stopped for a decision."""
        return call.id in self._input.transcript.waiting_calls

    def bridge(self, create_port: Callable[[TurnPort], TurnPort], resources: Resources) -> Self:
        """Return this turn for an agent on another event loop, such as `asyncio_agent`'s."""
        bridged = copy.copy(self)
        bridged._port, bridged.resources = create_port(self._port), resources
        return bridged


async def run_agent(agent: Agent, turn_input: TurnInput, channel: Channel) -> None:
    """Call `agent` with its `Turn`, and leave the final state in `turn_input.result`."""
    recorder = Recorder(turn_input, channel)
    calls = CallTracker(recorder)
    try:
        await calls.record_initial_results()
        await checkpoint_if_cancelled()
        await agent(Turn(recorder, calls))
        if recorder.replay:
            recorder.replay.require_all_repeated()
    finally:
        turn_input.result.final_state = recorder.capture_state()


def _get_own_decision(turn_input: TurnInput) -> Decision | None:
    """An answer to a sub-agent is, to its parent, permission to continue that sub-agent's call."""
    decision = turn_input.decision
    if decision is None or not decision.subagent_call_ids:
        return decision
    calls = (call for message in reversed(turn_input.history) for call in message.tool_calls)
    return Decision(next(c for c in calls if c.id == decision.subagent_call_ids[0]), True)


def _encode_text(frame_type: str, text: str) -> Payload:
    if type(text) is not str:
        if not isinstance(text, str):
            raise TypeError(f"a {frame_type} frame takes text, not {type(text).__name__}")
        text = str.__str__(text)  # the encoder refuses a subclass, such as LangChain's
    try:
        return frame_type, encode_json(text)
    except UnicodeEncodeError:
        return frame_type, encode_json(replace_surrogates(text))
