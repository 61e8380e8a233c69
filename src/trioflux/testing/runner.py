"""`run_agent`: a simulated user of one session, under a mock clock."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from math import inf
from typing import Any

import attrs
import trio
import trio.testing

from trioflux.core.frames import MESSAGE, Frame
from trioflux.core.messages import Message
from trioflux.core.requests import generate_id
from trioflux.runtime.lifecycle import open_runtime
from trioflux.runtime.runtime import Runtime
from trioflux.runtime.session import Session
from trioflux.session.reader import Reader
from trioflux.session.turn import Agent
from trioflux.tasks.exceptions import raise_lone_exception
from trioflux.testing.crashes import CrashableStore, CrashSchedule
from trioflux.testing.inputs import Answer, Approve, Reject, Send, Steer
from trioflux.testing.result import Result

_Input = Send | Approve | Reject | Answer
# Takes a session and `after=`. It is safe to repeat, because it carries a turn id.
_Request = Callable[..., AbstractAsyncContextManager[Reader]]
# What the user does during a turn, each with its deadline.
_Actions = dict[Callable[[], Awaitable[None]], float]


def run_agent(
    agent: Agent,
    *inputs: str | Send | Approve | Reject | Answer,
    user: str | None = None,
    history: Sequence[Message] = (),
    claims: Mapping[str, Any] | None = None,
    access_token: str | None = None,
    **limits: Any,
) -> list[Result]:
    """Run one turn per input, in one in-memory session, under Trio's mock clock.

    Call it from a synchronous test. The clock advances whenever all tasks are blocked, so the
    agent must not wait for a real socket. The clock does not advance while a thread runs.

    Args:
        agent: The agent under test.
        *inputs: A string or `Send` for a message; `Approve`, `Reject` or `Answer` for an interrupt.
        user: The owner of the session.
        history: The initial messages of the session.
        claims: The user's claims, for `turn.claims`.
        access_token: The user's token, for `turn.access_token`.
        **limits: Keyword arguments for `open_runtime`, such as `max_wall_seconds`.

    Returns:
        One `Result` per input.

    Raises:
        AssertionError: If an input is a decision and no interrupt is pending, or a turn ends
            before one of its `crashes`, or completes without one of its `steering` messages.
        InvalidRequest: If an input is invalid, such as `modified_args` that the tool refuses.
    """
    clock = trio.testing.MockClock()
    turn_inputs = [Send(each) if isinstance(each, str) else each for each in inputs]
    has_crashes = any(turn_input.crashes for turn_input in turn_inputs)
    if has_crashes and "store" in limits:
        raise ValueError("crashes use a store of their own, so store cannot be given")

    async def run_session() -> list[Result]:
        trio.lowlevel.spawn_system_task(_advance_clock_when_idle, clock)
        async with AsyncExitStack() as stack:
            identity = {"claims": claims, "access_token": access_token}
            driver = _SessionDriver(agent, limits, identity, stack)
            await driver.start_runtime(CrashableStore(is_persistent=has_crashes))
            driver.session = await driver.runtime.create_session(user=user, history=history)
            return [await driver.run_turn(turn_input) for turn_input in turn_inputs]

    return trio.run(run_session, clock=clock)


@attrs.define(eq=False)
class _SessionDriver:
    _agent: Agent
    _limits: dict[str, Any]
    _identity: dict[str, Any]
    _stack: AsyncExitStack
    _store: CrashableStore = attrs.field(init=False)
    runtime: Runtime = attrs.field(init=False)
    session: Session = attrs.field(init=False)

    async def start_runtime(self, store: CrashableStore) -> None:
        options: dict[str, Any] = {"store": store, **self._limits}
        self._store = store
        self.runtime = await self._stack.enter_async_context(open_runtime(self._agent, **options))

    async def run_turn(self, turn_input: _Input) -> Result:
        start_time, request = trio.current_time(), await self._build_request(turn_input)
        actions: _Actions = {self._stop_turn: start_time + turn_input.stop_after}
        for steer in turn_input.steering:
            actions[partial(self._send_steering, generate_id(), steer)] = start_time + steer.after
        schedule = self._store.schedule = CrashSchedule(turn_input.crashes)
        received: list[Frame] = []
        await self._read_attempt(request, received, actions)
        while self._store.successor:
            await self._restart_runtime(self._store.successor)
            await self._read_attempt(request, received, actions)
        self._store.schedule = CrashSchedule()
        seconds = trio.current_time() - start_time
        messages, state = await self.session.messages(), await self.session.get_state()
        result = Result(received, messages, seconds, state, schedule.commit_count)
        if schedule.pending:
            raise AssertionError(f"the turn ended before {schedule.pending[0]!r}")
        joined = [payload["content"] for payload in result.payloads(MESSAGE)]
        for steer in turn_input.steering:
            if result.reason == "complete" and steer.content not in joined:
                raise AssertionError(f"the turn completed before {steer!r} could join it")
        return result

    async def _build_request(self, turn_input: _Input) -> _Request:
        options: dict[str, Any] = self._identity | {
            "turn_id": generate_id(),
            "context": turn_input.context,
            "client_tools": turn_input.client_tools,
        }
        if isinstance(turn_input, Send):
            file_ids = list(turn_input.attachment_ids)
            for file in turn_input.files:
                info = await self.runtime.files.upload(
                    file.content, name=file.name, media_type=file.media_type, user=self.session.user
                )
                file_ids.append(info.id)
            content = turn_input.content
            return partial(Session.stream, content=content, attachment_ids=file_ids, **options)
        if (interrupt := (await self.session.info()).interrupt) is None:
            raise AssertionError(f"{turn_input!r} has nothing to decide: no interrupt is pending")
        match turn_input:
            case Approve():
                options.update(decision="approve", modified_args=turn_input.modified_args)
            case Reject():
                options.update(decision="reject", reason=turn_input.reason)
            case Answer(error=None):
                options.update(result=turn_input.result)
            case Answer():
                options.update(error=turn_input.error)
        return partial(Session.resume, interrupt_id=interrupt["interrupt_id"], **options)

    async def _read_attempt(
        self,
        request: _Request,
        received: list[Frame],
        actions: _Actions,
    ) -> None:
        """Append frames to `received` until the turn ends or the runtime crashes.

        Each of `actions` runs at its deadline, and is removed once it has finished.
        """

        async def cancel_at_crash() -> None:
            await self._store.crashed.wait()
            nursery.cancel_scope.cancel()

        async def run_action(action: Callable[[], Awaitable[None]]) -> None:
            await trio.sleep_until(actions[action])
            await action()
            del actions[action]

        with raise_lone_exception():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(cancel_at_crash)
                cursor = received[-1].event_id if received else None
                async with request(self.session, after=cursor) as reader:
                    for action in actions:
                        nursery.start_soon(run_action, action)
                    async for frame in reader:
                        received.append(frame)
                nursery.cancel_scope.cancel()

    async def _restart_runtime(self, store: CrashableStore) -> None:
        async with trio.open_nursery() as nursery:
            # Cancel the agent before its writes return, so that it has no further side effects.
            nursery.start_soon(self.runtime.drain, 0)
            await trio.testing.wait_all_tasks_blocked()
            self._store.discarded.set()
        await self._stack.aclose()
        await self.start_runtime(store)
        self.session = self.runtime.session(self.session.id, user=self.session.user)

    async def _stop_turn(self) -> None:
        await self.session.stop()

    async def _send_steering(self, turn_id: str, steer: Steer) -> None:
        options = {"turn_id": turn_id, "if_busy": "steer", **self._identity}
        async with self.session.stream(steer.content, **options):
            pass


async def _advance_clock_when_idle(clock: trio.testing.MockClock) -> None:
    # The clock's own autojump would expire the timeout of a tool that runs in a thread.
    while True:
        await trio.testing.wait_all_tasks_blocked(cushion=1e-6)
        if trio.testing.active_thread_count():
            await trio.testing.wait_all_threads_completed()
        elif (seconds := trio.lowlevel.current_statistics().seconds_to_next_deadline) < inf:
            clock.jump(max(seconds, 1e-9))
