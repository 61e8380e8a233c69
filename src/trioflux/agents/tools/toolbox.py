"""Runs the tool calls of a step concurrently, at most once, and after any required approval."""

import inspect
import logging
from collections.abc import Iterable
from typing import Any

import attrs
import trio

from trioflux.agents.tools.base import MAX_NAME_LENGTH, Arguments, Tool, ToolError, ToolSource
from trioflux.agents.tools.threads import open_reservation
from trioflux.core.encoding import encode_json, replace_surrogates
from trioflux.core.errors import ConfigError, InvalidRequest
from trioflux.core.interrupts import Decision, InterruptKind
from trioflux.core.messages import ResultStatus, ToolCall
from trioflux.session.steps.endings import is_asyncio_error
from trioflux.session.subagent import SubagentInterrupted
from trioflux.session.turn import Turn
from trioflux.tasks import tracing
from trioflux.tasks.exceptions import flatten_exception_group
from trioflux.tasks.resources import Resources

logger = logging.getLogger("trioflux")

DEFAULT_MAX_RESULT_BYTES = 100_000
MAX_CONCURRENT_CALLS = 64
_MAX_QUOTED_CHARACTERS = 200


class Toolbox:
    """A set of tools and the logic that runs their calls, for `ModelAgent` or a custom agent.

    Args:
        tools: Tools, and tool sources such as `McpServer`.
        max_result_bytes: The size at which a tool's result is truncated.

    Raises:
        ConfigError: If an entry of `tools` is not a tool, two tools have the same name, or
            `max_result_bytes` is not positive.
    """

    def __init__(
        self,
        tools: Iterable[Tool | ToolSource] = (),
        *,
        max_result_bytes: int = DEFAULT_MAX_RESULT_BYTES,
    ) -> None:
        if max_result_bytes <= 0:
            raise ConfigError(f"max_result_bytes must be positive, not {max_result_bytes}")
        self._entries = list(tools)
        for entry in self._entries:
            if not isinstance(entry, Tool | ToolSource):
                raise ConfigError(f"{entry!r} is not a tool: decorate it with @trioflux.tool")
        self._tools_by_name = _index_by_name(
            entry for entry in self._entries if isinstance(entry, Tool)
        )
        self._max_result_bytes = max_result_bytes

    async def tools(self, resources: Resources) -> list[Tool]:
        """Return all tools, including those that tool sources discover through `resources`.

        A discovered tool whose name is taken gets a suffix: `_2`, `_3` and so on.
        """
        tools: list[Tool] = []
        used_names = {entry.name for entry in self._entries if isinstance(entry, Tool)}
        for entry in self._entries:
            if isinstance(entry, Tool):
                tools.append(entry)
            else:
                tools += [_claim_name(tool, used_names) for tool in await entry.tools(resources)]
        self._tools_by_name = _index_by_name(tools)
        return tools

    async def list_tools(self, turn: Turn) -> list[Tool]:
        """Return the tools to offer in `turn`: all tools, and client tools with other names."""
        tools = await self.tools(turn.resources)
        server_names = {tool.name for tool in tools}
        return tools + [
            Tool(tool.name, tool.description, tool.parameters, run=None)
            for tool in turn.client_tools
            if tool.name not in server_names
        ]

    async def prepare(self, resources: Resources) -> None:
        """Discover the tools of every tool source, and prepare each tool, such as a sub-agent."""
        for tool in await self.tools(resources):
            if tool.prepare:
                await tool.prepare(resources)

    @trio.lowlevel.enable_ki_protection
    def check_arguments(self, name: str, arguments: Arguments) -> None:
        """Raise `InvalidRequest` if the tool `name` is unknown or does not accept `arguments`."""
        _run_check(_find_tool(self._tools_by_name, name), arguments)

    async def run(self, turn: Turn) -> None:
        """Run the open calls of `turn` and store their results.

        If a call requires approval or runs on the client, the turn ends with an interrupt after
        the other calls finish.

        Call this after `turn.end_step`, and at the start of a turn, which may carry a decision.
        """
        if not (calls := turn.open_calls):
            return
        tools = _index_by_name(await self.list_tools(turn))
        approval = _get_unused_approval(turn)
        interrupt_kinds: dict[str, InterruptKind] = {}
        limiter = trio.CapacityLimiter(MAX_CONCURRENT_CALLS)

        # Ctrl-C is delivered to another task, so a KeyboardInterrupt here comes from the tool.
        @trio.lowlevel.enable_ki_protection
        async def process_call(call: ToolCall) -> None:
            try:
                limiter.acquire_nowait()
            except trio.WouldBlock:
                await turn.defer_call(call)
                await limiter.acquire()
            try:
                await check_and_execute(call)
            finally:
                limiter.release()

        async def check_and_execute(call: ToolCall) -> None:
            approved = approval if approval and approval.call.id == call.id else None
            try:
                tool, arguments = _validate_call(tools, call, approved)
            except InvalidRequest as error:
                await self._add_result(turn, call, f"The call was not run: {error}", "not_run")
                return
            is_authorized = approved or turn.is_subagent_waiting(call)
            if tool.run is None or (
                not is_authorized and await _needs_approval(turn, tool, call, arguments)
            ):
                interrupt_kinds[call.id] = "approval" if tool.run else "client_tool"
                await turn.defer_call(call)
                return
            if approved:
                call = attrs.evolve(call, arguments=approved.arguments)
            try:
                result, status = await _execute_call(turn, tool, call, arguments)
            except SubagentInterrupted:
                interrupt_kinds[call.id] = "approval"  # `turn.interrupt` uses the sub-agent's kind
            else:
                await self._add_result(turn, call, result, status)

        async with trio.open_nursery() as nursery:
            for call in calls:
                nursery.start_soon(process_call, call)
        for call in calls:
            if kind := interrupt_kinds.get(call.id):
                await turn.interrupt(call, kind=kind)

    async def _add_result(
        self, turn: Turn, call: ToolCall, result: Any, status: ResultStatus
    ) -> None:
        if isinstance(result, str):
            result = replace_surrogates(result)
        try:
            data = result.encode() if isinstance(result, str) else encode_json(result)
        except (TypeError, ValueError, RecursionError) as error:
            logger.error("the tool %r returned a value that is not JSON: %s", call.name, error)
            result, status = "The tool ran, but its result is not JSON.", "error"
        else:
            if len(data) > (limit := self._max_result_bytes):
                prefix = data[:limit].decode(errors="ignore")
                result = f"{prefix}\n(Cut off: these are the first {limit} of {len(data)} bytes.)"
        await turn.add_result(call, result, status=status)


def _index_by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    tools_by_name: dict[str, Tool] = {}
    for tool in tools:
        if tool.name in tools_by_name:
            raise ConfigError(f"two tools are named {tool.name!r}")
        tools_by_name[tool.name] = tool
    return tools_by_name


def _claim_name(tool: Tool, used_names: set[str]) -> Tool:
    """Return `tool` with a name that is not in `used_names`, and add that name to the set."""
    name, number = tool.name, 1
    while name in used_names:
        suffix = f"_{(number := number + 1)}"
        name = tool.name[: MAX_NAME_LENGTH - len(suffix)] + suffix
    used_names.add(name)
    return tool if name == tool.name else attrs.evolve(tool, name=name)


def _find_tool(tools: dict[str, Tool], name: str) -> Tool:
    if name not in tools:
        tool_names = ", ".join(tools) or "none"
        raise InvalidRequest(
            f"unknown tool {name[:_MAX_QUOTED_CHARACTERS]!r}. The tools are: {tool_names}"
        )
    return tools[name]


def _get_unused_approval(turn: Turn) -> Decision | None:
    """Return the turn's approval, unless a later step may have reused its call id."""
    if not (turn.decision and turn.decision.approved and turn.decision.kind == "approval"):
        return None
    has_new_calls = any(message.tool_calls for message in turn.messages[len(turn.history) :])
    return None if has_new_calls else turn.decision


def _validate_call(
    tools: dict[str, Tool], call: ToolCall, approval: Decision | None
) -> tuple[Tool, Arguments]:
    tool = _find_tool(tools, call.name)
    if call.bad_arguments is not None:
        quoted = call.bad_arguments[:_MAX_QUOTED_CHARACTERS]
        raise InvalidRequest(f"its arguments are cut off, or are not a JSON object: {quoted}")
    return tool, _run_check(tool, approval.arguments if approval else call.arguments)


def _run_check(tool: Tool, arguments: Arguments) -> Arguments:
    """Return the result of `tool.check`. Raises only `InvalidRequest`, with no secrets."""
    try:
        return tool.check(arguments)
    except InvalidRequest:
        raise
    except BaseException as error:
        raise InvalidRequest(_describe_failure(error, tool)) from None


async def _needs_approval(turn: Turn, tool: Tool, call: ToolCall, arguments: Arguments) -> bool:
    if not callable(predicate := tool.needs_approval):
        return predicate
    try:
        answer = predicate(arguments)
        if not inspect.isawaitable(answer):
            return bool(answer)
        try:
            await turn.defer_call(call)  # the predicate has no time limit
            return bool(await answer)
        finally:
            if inspect.iscoroutine(answer):
                answer.close()  # it was never awaited if the turn was stopped first
    except BaseException as error:
        await _propagate_cancellation(error, tool)
        logger.exception(
            "needs_approval of the tool %r failed, so the call requires approval", tool.name
        )
        return True


async def _execute_call(
    turn: Turn, tool: Tool, call: ToolCall, arguments: Arguments
) -> tuple[Any, ResultStatus]:
    """Run `call`, and return its result and status. Raises `SubagentInterrupted`."""
    assert tool.run
    attributes: tracing.Attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool.name,
        "gen_ai.tool.call.id": call.id,
    }
    timeout_seconds = tool.timeout_seconds
    await trio.lowlevel.checkpoint_if_cancelled()
    with open_reservation() as reservation:
        if tool.runs_in_thread and not reservation.try_acquire():
            await turn.defer_call(call)
            with trio.move_on_after(timeout_seconds):
                await reservation.acquire()
            if not reservation.is_available:
                cause = f"no thread was free for {timeout_seconds:g} seconds"
                return f"The call was not run: {cause}.", "not_run"
        await turn.start_call(call, idempotent=tool.idempotent)
        with tracing.span(f"execute_tool {tool.name}", attributes) as attributes:
            try:
                with trio.move_on_after(timeout_seconds), turn.open_call_scope(call):
                    extra_arguments = (call,) if tool.takes_call else ()
                    return await tool.run(turn, arguments, *extra_arguments), "ok"
            except SubagentInterrupted:
                raise
            except BaseException as error:
                await _propagate_cancellation(error, tool)
                attributes["error.type"] = type(error).__name__
                return _describe_failure(error, tool), _get_failure_status(error)
            attributes["error.type"] = "timeout"
            return (
                f"The tool timed out after {timeout_seconds:g} seconds: outcome unknown.",
                "unknown",
            )


async def _propagate_cancellation(error: BaseException, tool: Tool) -> None:
    """Raise `Cancelled` if `error` holds one and this task is cancelled; otherwise return."""
    is_cancelled = [isinstance(leaf, trio.Cancelled) for leaf in flatten_exception_group(error)]
    if any(is_cancelled):
        if not all(is_cancelled):
            logger.error("the tool %r failed while cancelled", tool.name, exc_info=error)
        await trio.lowlevel.checkpoint_if_cancelled()


def _describe_failure(error: BaseException, tool: Tool) -> str:
    """Return the text for the model and the client. Only a `ToolError`'s own text is in it."""
    leaves = flatten_exception_group(error)
    unexpected = [leaf for leaf in leaves if not isinstance(leaf, ToolError)]
    if not unexpected:
        return "\n".join(map(str, leaves))
    hint = '; it seems to use asyncio, so define it with @trioflux.tool(runs_on="asyncio")'
    logger.error("the tool %r failed%s", tool.name, hint * is_asyncio_error(error), exc_info=error)
    return f"The tool failed with {type(unexpected[0]).__name__}."


def _get_failure_status(error: BaseException) -> ResultStatus:
    """Return the status that all exceptions in `error` specify, or `error` if they differ."""
    statuses: set[ResultStatus] = {
        leaf.result_status if isinstance(leaf, ToolError) else "error"
        for leaf in flatten_exception_group(error)
    }
    return statuses.pop() if len(statuses) == 1 else "error"
