"""A model that uses the next of several models when one fails."""

import logging
from collections.abc import Awaitable, Callable

import attrs

from trioflux.core.errors import ConfigError, UpstreamError
from trioflux.models.base import Model, ModelCall
from trioflux.models.continuation import ReplyBuilder
from trioflux.models.errors import Refused, TooManyCalls
from trioflux.models.output import Output
from trioflux.models.prompt import Prompt, Reply
from trioflux.session.turn import Turn

logger = logging.getLogger("trioflux")


class FallbackModel(Model):
    """Calls each of `models` in order until one replies. A cut reply is continued by the next.

    Each model first makes its own retries. Content that a provider refuses is not sent to another.

    Raises:
        ConfigError: `models` is empty, or one of them is not a `Model`.
    """

    def __init__(self, *models: Model) -> None:
        if not models or not all(isinstance(model, Model) for model in models):
            raise ConfigError(f"FallbackModel takes one or more Model arguments, not {models!r}")
        super().__init__(models[0].name)
        self.models = models
        # A model ignores the sampling fields that it does not support.
        self.sampling_fields = models[0].sampling_fields

    def __repr__(self) -> str:
        return f"FallbackModel({', '.join(map(repr, self.models))})"

    async def generate(self, turn: Turn, prompt: Prompt, output: Output) -> Reply:
        """Return the first reply to `prompt`. Raises the last model's `UpstreamError`."""
        builder = ReplyBuilder(output)
        return await self._try_models(lambda model: builder.generate_reply(model, turn, prompt))

    async def _run_call(self, call: ModelCall) -> Reply:
        # Each model truncates the history for its own context window, and has its own span.
        # What only a later model refuses must stay in the first model's prompts.
        later_call = attrs.evolve(call, records_refusal=False)
        return await self._try_models(
            lambda model: model._run_call(call if model is self.models[0] else later_call)
        )

    async def _try_models(self, generate: Callable[[Model], Awaitable[Reply]]) -> Reply:
        for model in self.models[:-1]:
            try:
                return await generate(model)
            except (Refused, TooManyCalls):
                raise
            except UpstreamError as error:
                logger.warning("%r failed, so the next model is used: %s", model, error.message)
        return await generate(self.models[-1])
