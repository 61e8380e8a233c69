"""Language models, streamed into a turn."""

from trioflux.models.anthropic.model import AnthropicModel
from trioflux.models.base import Model
from trioflux.models.errors import ContextOverflow, Refused
from trioflux.models.fallback import FallbackModel
from trioflux.models.openai.model import OpenAIModel
from trioflux.models.output import Output
from trioflux.models.prompt import Document, Image, Prompt, Reply, ToolSpec
from trioflux.models.responses.model import OpenAIResponsesModel

__all__ = [
    "AnthropicModel",
    "ContextOverflow",
    "Document",
    "FallbackModel",
    "Image",
    "Model",
    "OpenAIModel",
    "OpenAIResponsesModel",
    "Output",
    "Prompt",
    "Refused",
    "Reply",
    "ToolSpec",
]
