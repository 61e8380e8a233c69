"""The model class for OpenAI's chat completions API."""

from functools import partial
from typing import Any, ClassVar

from trioflux.models.http.remote_model import RemoteModel
from trioflux.models.http.request_fallback import RequestFallback, create_field_removal
from trioflux.models.openai import encoder
from trioflux.models.openai.decoder import OpenAIDecoder
from trioflux.models.prompt import Prompt
from trioflux.models.wire.schemas import append_schema_instruction, build_schema_format

Json = dict[str, Any]

_OPENAI_HOST_SUFFIXES = (b"api.openai.com", b".openai.azure.com", b".cognitiveservices.azure.com")


def _rename_field(old_name: str, new_name: str, fields: Json, *_: object) -> None:
    if old_name in fields:
        fields.setdefault(new_name, fields.pop(old_name))


def _add_reasoning(fields: Json, prompt: Prompt, model: str) -> None:
    fields["messages"] = encoder.encode_messages(prompt, model, always_reasoning=True)


def _remove_message_fields(names: tuple[str, ...], fields: Json, *_: object) -> None:
    fields["messages"] = [
        {name: value for name, value in message.items() if name not in names}
        for message in fields["messages"]
    ]


def _use_json_mode(fields: Json, prompt: Prompt, model: str) -> None:
    if prompt.output_schema is not None:
        system = append_schema_instruction(prompt.system, prompt.output_schema)
        conversation = fields["messages"][bool(prompt.system) :]
        fields["messages"] = [{"role": "system", "content": system}, *conversation]
        fields["response_format"] = {"type": "json_object"}


class OpenAIModel(RemoteModel):
    """A model served over OpenAI's chat completions API. `RemoteModel` describes the arguments.

    Compatible servers include DeepSeek, llama.cpp, vLLM and Ollama.
    """

    provider_name = "openai"
    _BASE_URL = "https://api.openai.com/v1"
    _PATH = "/chat/completions"
    _KEY_HEADER = "authorization", "Bearer "
    _DECODER_CLASS = OpenAIDecoder
    _FALLBACKS = (
        create_field_removal("stream_options"),
        RequestFallback(
            r"max_completion_tokens|max_tokens\W.{0,20}(not |un)supported|unsupported.*max_tokens",
            partial(_rename_field, "max_tokens", "max_completion_tokens"),
        ),
        RequestFallback(
            "max_completion_tokens", partial(_rename_field, "max_completion_tokens", "max_tokens")
        ),
        RequestFallback(
            r"reasoning_content.{0,80}(passed back|missing|required)|missing\W+reasoning_content",
            _add_reasoning,
        ),
        RequestFallback(
            r"^(?!.*(passed back|missing)).*reasoning_content",
            partial(_remove_message_fields, ("reasoning_content",)),
        ),
        RequestFallback(
            "|".join(("signature", *encoder.SIGNED_FIELDS)),
            partial(_remove_message_fields, (*encoder.SIGNED_FIELDS, "reasoning_text")),
            is_persistent=False,
        ),
        RequestFallback("response_format|json_schema", _use_json_mode, is_persistent=False),
    )
    _SAMPLING_FIELD_NAMES: ClassVar = {
        field: field
        for field in (
            *("temperature", "top_p", "frequency_penalty", "presence_penalty"),
            *("seed", "stop", "max_tokens", "response_format"),
        )
    }

    def _get_request_defaults(self, extra: Json) -> tuple[Json, dict[str, str]]:
        return {"stream_options": {"include_usage": True}}, {}

    def _encode_prompt(self, prompt: Prompt) -> Json:
        is_deepseek = self.endpoint.url.raw_host == b"api.deepseek.com"
        fields: Json = {
            "messages": encoder.encode_messages(prompt, self.name, always_reasoning=is_deepseek),
            "tools": map(encoder.encode_tool, prompt.tools),
        }
        if prompt.output_schema is not None:
            schema_format = build_schema_format(prompt.output_schema)
            fields["response_format"] = {"type": "json_schema", "json_schema": schema_format}
        return fields

    def _encode_sampling(self, prompt: Prompt) -> Json:
        fields = super()._encode_sampling(prompt)
        # OpenAI's reasoning models reject `max_tokens`; some other servers ignore the new name.
        if fields and self.endpoint.url.raw_host.endswith(_OPENAI_HOST_SUFFIXES):
            _rename_field("max_tokens", "max_completion_tokens", fields)
        return fields
