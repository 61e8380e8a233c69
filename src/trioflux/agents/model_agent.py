"""The built-in agent, which alternates between model calls and tool calls."""

import inspect
from collections.abc import Awaitable, Callable, Iterable

from trioflux.agents.client_context import add_client_context
from trioflux.agents.tools.base import Arguments, Tool, ToolSource
from trioflux.agents.tools.toolbox import DEFAULT_MAX_RESULT_BYTES, Toolbox
from trioflux.core.errors import ConfigError
from trioflux.models.base import AttachmentLoader, Model
from trioflux.session.turn import Turn
from trioflux.tasks.resources import Resources

DEFAULT_MAX_STEPS = 25


class ModelAgent:
    """An agent that calls a model and runs its tool calls, until a reply has no tool calls.

    Args:
        model: The model to call.
        system: The system prompt, or a function of the turn that returns it. The function is
            called before each model call, and may be async.
        tools: Tools, and tool sources such as `McpServer`.
        attachments: An async function of an attachment id and the turn, which returns text or
            an `Image`.
        max_steps: The maximum number of model calls per turn. At the limit, the turn ends with
            the reason `length`.
        max_result_bytes: The size at which a tool's result is truncated.
        resumable: Whether a turn continues after a crash or a deploy.

    Raises:
        ConfigError: If `model` is not a `Model`, a limit is not positive, or `tools` is invalid.
    """

    def __init__(
        self,
        model: Model,
        *,
        system: str | Callable[[Turn], str | Awaitable[str]] | None = None,
        tools: Iterable[Tool | ToolSource] = (),
        attachments: AttachmentLoader | None = None,
        max_steps: int = DEFAULT_MAX_STEPS,
        max_result_bytes: int = DEFAULT_MAX_RESULT_BYTES,
        resumable: bool = True,
    ) -> None:
        if not isinstance(model, Model):
            raise ConfigError(f"model must be a Model, such as OpenAIModel(NAME), not {model!r}")
        if max_steps < 1:
            raise ConfigError(f"max_steps must be at least 1, not {max_steps}")
        self.model = model
        self.sampling_fields = model.sampling_fields
        self.system = system
        self.toolbox = Toolbox(tools, max_result_bytes=max_result_bytes)
        self.attachments = attachments
        self.max_steps = max_steps
        self.resumable = resumable

    async def __call__(self, turn: Turn) -> None:
        """Run `turn`, starting with any tool calls that the previous turn left open."""
        await self.toolbox.run(turn)
        tools = await self.toolbox.list_tools(turn)
        model_turn = add_client_context(turn)
        # A later attempt repeats the stored steps in this loop, so they count toward `max_steps`.
        for _ in range(self.max_steps):
            system = self.system(turn) if callable(self.system) else self.system
            if inspect.isawaitable(system):
                system = await system
            reply = await self.model.stream(
                model_turn, system=system, tools=tools, attachments=self.attachments, commit=False
            )
            has_next_step = reply.calls or reply.finish == "paused"
            if has_next_step or reply.provider_state:  # a final text-only step ends with the turn
                await turn.end_step(reply.calls, reply.provider_state, defer=True)
            if not has_next_step:
                return
            await self.toolbox.run(turn)
        turn.done_fields.update(reason="length", max_steps=self.max_steps)

    async def prepare(self, resources: Resources) -> None:
        """Discover and prepare the tools, keeping connections in `resources`."""
        await self.toolbox.prepare(resources)

    def check_arguments(self, name: str, arguments: Arguments) -> None:
        """Raise `InvalidRequest` if the tool `name` is unknown or does not accept `arguments`."""
        self.toolbox.check_arguments(name, arguments)
