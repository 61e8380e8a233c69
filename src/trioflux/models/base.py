"""The base class of all models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import attrs

from trioflux.core.messages import Message, Usage
from trioflux.models import history, journal, typed_output
from trioflux.models.attachments import AttachmentLoader
from trioflux.models.continuation import ReplyBuilder
from trioflux.models.output import Output, TextCallback, create_output
from trioflux.models.prompt import Prompt, Reply, ToolSpec
from trioflux.models.truncation.truncator import Truncator
from trioflux.session.turn import Turn
from trioflux.tasks import tracing

if TYPE_CHECKING:
    from pydantic import BaseModel

__all__ = ["AttachmentLoader", "Model"]


@attrs.frozen
class ModelCall:
    """One call of `Model.stream`. `is_history` is true if `prompt` holds the stored messages."""

    turn: Turn
    prompt: Prompt
    builder: ReplyBuilder
    loader: AttachmentLoader | None
    is_history: bool
    # Whether a message that the model refuses is omitted from all later prompts.
    records_refusal: bool = True


class Model(ABC):
    """The model called `name`. Subclasses implement `generate`; agents call `stream`.

    One instance serves any number of turns and runtimes.
    """

    sampling_fields: frozenset[str] = frozenset()
    """The fields of `Prompt.sampling` that the model supports, and that a caller may set."""

    provider_name: str = "custom"
    """The `gen_ai.provider.name` of the model's spans."""

    max_retries: int = 0
    """How often `stream` continues a reply that a temporary error cut off."""

    continues_exactly: bool = False
    """True if `generate` never repeats `Prompt.cut_reply`, so that no overlap is removed."""

    text_state_keys: frozenset[str] = frozenset()
    """The keys of `Reply.provider_state` that hold its text. A continued reply omits them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._truncator = Truncator()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @abstractmethod
    async def generate(self, turn: Turn, prompt: Prompt, output: Output) -> Reply:
        """Send `prompt` to the model, stream its deltas to `output`, and return the reply.

        Raises `UpstreamError`, such as `Refused` or `ContextOverflow`.
        """

    async def stream(
        self,
        turn: Turn,
        messages: Sequence[Message] | None = None,
        *,
        system: str | None = None,
        tools: Sequence[ToolSpec] = (),
        attachments: AttachmentLoader | None = None,
        on_text: TextCallback | None = None,
        on_reasoning: TextCallback | None = None,
        quiet: bool = False,
        output_type: "type[BaseModel] | None" = None,
        commit: bool = True,
    ) -> Reply:
        """Stream the model's reply as frames of `turn`. Cancellation closes the connection.

        In a later attempt of a resumable turn, a finished call returns its stored reply, and a
        call that was cut off continues.

        Args:
            turn: The running turn.
            messages: The messages to send. The default is `turn.messages`.
            system: The system prompt.
            tools: The tools that the model may call. Calls are returned, not run.
            attachments: An async function from an attachment id and the turn to text, an `Image` or
                a `Document`. The default reads uploaded files.
            on_text: An async function that receives each text delta instead of the turn.
            on_reasoning: The same, for reasoning.
            quiet: Emit no frames, and ignore `turn.sampling`.
            output_type: A Pydantic model class. The reply's text is emitted once it is valid, and
                `Reply.output` is the instance. An invalid reply is requested once more.
            commit: Whether a resumable turn stores the reply before this returns. False saves a
                write if `turn.end_step` or the end of the turn follows at once.

        Returns:
            The complete reply.

        Raises:
            UpstreamError: The request failed, and no retry succeeded.
            TurnError: An attachment of this turn could not be loaded.
        """
        schema = None if output_type is None else typed_output.get_output_schema(output_type)
        key = None
        if messages is not None or quiet:
            type_name = output_type.__name__ if output_type else None
            key = journal.hash_prompt(messages or (), self.name, system, type_name)
        async with turn.open_model_step(key) as step:
            if step.is_finished:
                return typed_output.parse_output(journal.decode_reply(step.result), output_type)
            output = create_output(turn, on_text, on_reasoning, quiet=quiet)
            has_callbacks = bool(on_text or on_reasoning)
            if sent_deltas := await journal.restore_output(
                step, output, has_callbacks=has_callbacks
            ):
                turn.meter()  # stays incomplete, for the request that was cut off
            builder = ReplyBuilder(output, sent_deltas, streams_text=output_type is None)
            prompt = Prompt(
                _get_prompt_messages(turn, messages),
                system,
                tools,
                sampling={} if quiet else turn.sampling,
                output_schema=schema,
            )
            call = ModelCall(turn, prompt, builder, attachments, is_history=messages is None)
            if output_type is None:
                reply = await self._run_call(call)
            else:
                run_call = partial(self._run_call, call)
                reply = await typed_output.generate_typed_reply(run_call, builder, output_type)
            if not quiet:
                turn.done_fields["reason"] = "length" if reply.finish == "length" else "complete"
            if reply.calls:
                calls = history.deduplicate_call_ids(reply.calls, turn.messages)
                reply = attrs.evolve(reply, calls=calls)
            if step.is_recorded:
                await step.finish(journal.encode_reply(reply), wait=commit)
        return reply

    async def _run_call(self, call: ModelCall) -> Reply:
        """Return the whole reply from this model, within one span."""
        builder = call.builder
        builder.output.began = False  # an earlier model or request may have set it
        first_usage_index = len(builder.usages)
        attributes: tracing.Attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": self.provider_name,
            "gen_ai.request.model": self.name,
        }
        with tracing.span(f"chat {self.name}", attributes, is_client=True) as attributes:
            try:
                return await self._truncator.generate_reply(
                    partial(builder.generate_reply, self, call.turn),
                    call.turn,
                    call.prompt,
                    builder.output,
                    call.loader,
                    is_history=call.is_history,
                    records_refusal=call.is_history and call.records_refusal,
                )
            finally:
                usage = Usage.total(builder.usages[first_usage_index:])
                for field in ("input_tokens", "output_tokens"):
                    if (token_count := getattr(usage, field)) is not None:
                        attributes[f"gen_ai.usage.{field}"] = token_count


def _get_prompt_messages(turn: Turn, messages: Sequence[Message] | None) -> list[Message]:
    if messages is not None:
        return history.filter_prompt_messages(messages)
    filtered = history.filter_prompt_messages(turn.messages)
    if turn.superseded_results:
        history.add_superseded_results(filtered, turn.superseded_results)
    return filtered
