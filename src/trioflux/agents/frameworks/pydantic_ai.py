"""Runs a Pydantic AI agent, with its deferred tool calls as interrupts."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import pydantic_ai as ai
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.messages import ToolResultEvent
from pydantic_core import to_json, to_jsonable_python

from trioflux.agents.frameworks.turns import (
    find_open_call,
    has_steering_message,
    mark_open_calls_on_error,
    read_attachments,
    record_finish_reason,
)
from trioflux.core.errors import ConfigError
from trioflux.core.messages import Message, ResultStatus, ToolCall
from trioflux.models.history import filter_prompt_messages
from trioflux.session.turn import Turn

# In `provider_state`: the original response, whose signatures a provider needs back.
_RESPONSE_KEY = "pydantic_ai"
# In `turn.state`: the open calls that the client runs. The others wait for approval.
_CLIENT_CALLS_KEY = "_pydantic_ai_client_calls"
_STATUS_BY_OUTCOME: dict[str, ResultStatus] = {"success": "ok", "skipped": "not_run"}


class PydanticAiAgent:
    """The asyncio agent behind `from_pydantic_ai`."""

    def __init__(self, assistant: Any, options: Callable[[Turn], Mapping[str, Any]] | None) -> None:
        if not isinstance(assistant, AbstractAgent):
            raise ConfigError(f"from_pydantic_ai expects a pydantic_ai.Agent, not {assistant!r}")
        self._assistant = assistant
        self._get_options = options

    async def __call__(self, turn: Turn) -> None:
        client_call_ids = turn.state.pop(_CLIENT_CALLS_KEY, [])
        approved_call = find_open_call(turn, turn.decision.call.id) if turn.decision else None
        is_finished = False
        while not is_finished:
            if turn.open_calls and not approved_call:
                call, turn.state[_CLIENT_CALLS_KEY] = turn.open_calls[0], client_call_ids
                await turn.interrupt(
                    call, kind="client_tool" if call.id in client_call_ids else "approval"
                )
            run = _Run(turn, client_call_ids)
            is_finished = await run.execute(
                self._assistant, self._build_options(turn), approved_call
            )
            approved_call = None

    def _build_options(self, turn: Turn) -> dict[str, Any]:
        options = dict(self._get_options(turn)) if self._get_options else {}
        # Pydantic AI adds the system prompt only to an empty history.
        options["capabilities"] = [ReinjectSystemPrompt(), *options.get("capabilities", ())]
        # It refuses another output type for an agent with output validators.
        if not getattr(self._assistant, "_output_validators", None):
            output_type = options.get("output_type", self._assistant.output_type)
            options["output_type"] = [output_type, ai.DeferredToolRequests]
        return options


@attrs.define
class _Run:
    """One run from the stored history, until an answer, a deferred call or a steering message."""

    turn: Turn
    client_call_ids: list[str]

    async def execute(
        self, assistant: AbstractAgent[Any, Any], options: dict[str, Any], approved: ToolCall | None
    ) -> bool:
        """Run the `approved` call, if any, and then the model. Return whether it has answered."""
        turn = self.turn
        # A run must answer all calls in its history, so those still undecided are omitted.
        undecided = [call for call in turn.open_calls if call != approved]
        history = await _convert_history(turn, undecided)
        if approved and turn.decision:
            await turn.start_call(approved)
            approval = ai.ToolApproved(override_args=turn.decision.modified_args)
            options["deferred_tool_results"] = ai.DeferredToolResults(
                approvals={approved.id: approval}
            )
        response = None
        async with assistant.iter(message_history=history, **options) as run:
            async for node in run:
                if assistant.is_model_request_node(node):
                    if undecided or ((response or approved) and has_steering_message(turn)):
                        return False
                    response = await self._stream_response(node, run.ctx)
                elif assistant.is_call_tools_node(node):
                    if response:
                        await self._record_calls(node.model_response)
                    await self._stream_results(node, run.ctx)
        output = run.result.output if run.result else None
        if isinstance(output, ai.DeferredToolRequests):
            self.client_call_ids += [call.tool_call_id for call in output.calls]
            return False
        if response and response.tool_calls:  # an output tool, so no text has been streamed
            if has_steering_message(turn):
                return False
            await turn.emit(output if isinstance(output, str) else to_json(output).decode())
        elif response:
            record_finish_reason(turn, response.finish_reason)
        return True

    async def _stream_response(self, node: Any, context: Any) -> ai.ModelResponse:
        turn, usage = self.turn, self.turn.meter()
        async with node.stream(context) as stream:
            async for event in stream:
                match event:
                    case ai.PartStartEvent(part=ai.TextPart(content=text)) if text:
                        await turn.emit(text)
                    case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)) if text:
                        await turn.emit(text)
                    case (
                        ai.PartStartEvent(part=ai.ThinkingPart(content=reasoning))
                        | ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=reasoning))
                    ) if reasoning:
                        await turn.emit_reasoning(reasoning)
        response: ai.ModelResponse = stream.response
        if (counts := response.usage).has_values():
            usage.input_tokens, usage.output_tokens = counts.input_tokens, counts.output_tokens
            usage.cached_input_tokens = counts.cache_read_tokens or None
            usage.reasoning_tokens = counts.details.get("reasoning_tokens") or None
            usage.complete = True
        return response

    async def _record_calls(self, response: ai.ModelResponse) -> None:
        if response.tool_calls:
            (stored,) = ai.ModelMessagesTypeAdapter.dump_python([response], mode="json")
            calls = [
                ToolCall(p.tool_call_id, p.tool_name, p.args_as_dict()) for p in response.tool_calls
            ]
            await self.turn.end_step(calls, {_RESPONSE_KEY: stored})

    async def _stream_results(self, node: Any, context: Any) -> None:
        turn = self.turn
        with mark_open_calls_on_error(turn):
            async with node.stream(context) as events:
                async for event in events:
                    if isinstance(event, ToolResultEvent) and (
                        call := find_open_call(turn, event.tool_call_id)
                    ):
                        result = to_jsonable_python(
                            event.part.content, bytes_mode="base64", fallback=str
                        )
                        status = _STATUS_BY_OUTCOME.get(event.part.outcome, "error")
                        await turn.add_result(call, result, status=status)


async def _convert_history(turn: Turn, omitted_calls: list[ToolCall]) -> list[ai.ModelMessage]:
    history: list[ai.ModelMessage] = []
    for message in filter_prompt_messages(turn.messages):
        if message.role == "assistant":
            history.append(_convert_response(message))
        elif message.role == "tool":
            result = ai.ToolReturnPart(
                message.name or "",
                message.content,
                message.tool_call_id or "",
                outcome="failed" if message.status == "error" else "success",
            )
            history.append(ai.ModelRequest([result]))
        else:
            files = [
                ai.BinaryContent(bytes(file), media_type=file.media_type)
                for file in await read_attachments(turn, message)
            ]
            content: Any = [message.content, *files] if files else message.content
            history.append(ai.ModelRequest([ai.UserPromptPart(content)]))
    if omitted_ids := {call.id for call in omitted_calls}:
        response = next(m for m in reversed(history) if isinstance(m, ai.ModelResponse))
        response.parts = [
            part for part in response.parts if getattr(part, "tool_call_id", 0) not in omitted_ids
        ]
    return history


def _convert_response(message: Message) -> ai.ModelMessage:
    if stored := (message.provider_state or {}).get(_RESPONSE_KEY):
        return ai.ModelMessagesTypeAdapter.validate_python([stored])[0]
    calls = [ai.ToolCallPart(call.name, call.arguments, call.id) for call in message.tool_calls]
    return ai.ModelResponse([ai.TextPart(message.content), *calls] if message.content else calls)
