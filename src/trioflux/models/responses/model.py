"""The model class for OpenAI's Responses API."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trioflux.core.errors import ConfigError
from trioflux.models.http.remote_model import RemoteModel
from trioflux.models.http.request_fallback import RequestFallback, create_field_removal
from trioflux.models.prompt import Prompt
from trioflux.models.responses import encoder
from trioflux.models.responses.chat_fields import translate_chat_fields
from trioflux.models.responses.decoder import ResponsesDecoder
from trioflux.models.wire.schemas import build_schema_format

Json = dict[str, Any]

_ENCRYPTED_REASONING = "reasoning.encrypted_content"


def _remove_summary_request(fields: Json, *_: object) -> None:
    reasoning = dict(fields.pop("reasoning", {}))
    reasoning.pop("summary", None)
    if reasoning:
        fields["reasoning"] = reasoning


def _remove_reasoning_items(fields: Json, prompt: Prompt, model: str) -> None:
    fields["input"] = encoder.encode_input(prompt, model, include_reasoning=False)


class OpenAIResponsesModel(RemoteModel):
    """A model served over OpenAI's Responses API. `RemoteModel` describes the arguments.

    `extra` also takes the fields of Chat Completions that have an equivalent here.
    """

    provider_name = "openai"
    _BASE_URL = "https://api.openai.com/v1"
    _PATH = "/responses"
    _KEY_HEADER = "authorization", "Bearer "
    _DECODER_CLASS = ResponsesDecoder
    _FALLBACKS = (
        create_field_removal("include", r"encrypted.content\W+is not supported|\binclude\b"),
        RequestFallback(
            r"encrypted.content|\bitem\b|\binput\[\d+\]",
            _remove_reasoning_items,
            is_persistent=False,
        ),
        # Models without reasoning, and unverified organisations, get no summaries.
        RequestFallback(r"^(?!.*\bitem\b).*(reasoning|summar)", _remove_summary_request),
    )
    _SAMPLING_FIELD_NAMES: ClassVar = {
        "temperature": "temperature",
        "top_p": "top_p",
        "max_tokens": "max_output_tokens",
        "response_format": "response_format",
    }

    def _normalize_extra(self, extra: Mapping[str, Any]) -> Json:
        if "input" in extra:
            raise ConfigError("the request field 'input' is set by trioflux")
        for name, expected_type in (("reasoning", dict), ("text", dict), ("include", list)):
            if not isinstance(extra.get(name), expected_type | None):
                raise ConfigError(f"the request field {name!r} must be a {expected_type.__name__}")
        fields = translate_chat_fields(extra)
        if (reasoning := fields.get("reasoning", {})) is not None:
            fields["reasoning"] = {"summary": "auto", **reasoning}
        if (include := fields.get("include", [])) is not None:
            fields["include"] = list(dict.fromkeys([*map(str, include), _ENCRYPTED_REASONING]))
        return fields

    def _get_request_defaults(self, extra: Json) -> tuple[Json, dict[str, str]]:
        return {"store": False}, {}

    def _encode_sampling(self, prompt: Prompt) -> Json:
        fields = translate_chat_fields(super()._encode_sampling(prompt))
        if "text" in fields:
            fields["text"] |= self._base_fields.get("text", {})
        return fields

    def _encode_prompt(self, prompt: Prompt) -> Json:
        fields: Json = {
            "input": encoder.encode_input(prompt, self.name),
            "tools": map(encoder.encode_tool, prompt.tools),
        }
        if prompt.system:
            fields["instructions"] = prompt.system
        if prompt.output_schema is not None:
            text_format = {"type": "json_schema", **build_schema_format(prompt.output_schema)}
            fields["text"] = self._base_fields.get("text", {}) | {"format": text_format}
        return fields
