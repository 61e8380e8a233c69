"""The model class for Anthropic's Messages API."""

from typing import Any, ClassVar

from trioflux.models.anthropic import codec
from trioflux.models.http.remote_model import RemoteModel
from trioflux.models.http.request_fallback import RequestFallback
from trioflux.models.prompt import Prompt
from trioflux.models.wire.schemas import append_schema_instruction, build_strict_schema

Json = dict[str, Any]

# Current models think by default, and their thinking counts towards `max_tokens`.
_DEFAULT_MAX_TOKENS = 32_000
_ANSWER_TOKENS = 8192


def _remove_thinking_blocks(fields: Json, *_: object) -> None:
    fields["messages"] = codec.remove_thinking_blocks(fields["messages"])


def _reduce_max_tokens(fields: Json, *_: object) -> None:
    if fields.get("max_tokens") == _DEFAULT_MAX_TOKENS:
        fields["max_tokens"] = _ANSWER_TOKENS


def _move_cache_control(fields: Json, *_: object) -> None:
    """Put `cache_control` on the last block, for a server that does not take it at the top."""
    if (cache_control := fields.pop("cache_control", None)) and fields["messages"]:
        *earlier_messages, last_message = fields["messages"]
        *blocks, last_block = last_message["content"]
        blocks.append(last_block | {"cache_control": cache_control})
        fields["messages"] = [*earlier_messages, last_message | {"content": blocks}]


def _remove_cache_control(fields: Json, *_: object) -> None:
    if fields["messages"]:
        *earlier_messages, last_message = fields["messages"]
        blocks = [dict(block) for block in last_message["content"]]
        blocks[-1].pop("cache_control", None)
        fields["messages"] = [*earlier_messages, last_message | {"content": blocks}]


def _get_output_schema(prompt: Prompt) -> Json | None:
    """Return `prompt.output_schema`, or else the schema of the caller's `response_format`."""
    if prompt.output_schema is not None:
        return prompt.output_schema
    match prompt.sampling.get("response_format"):
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema" | "json_object"}:
            return {"type": "object"}
    return None


def _move_schema_to_system(fields: Json, prompt: Prompt, *_: object) -> None:
    if (output_schema := _get_output_schema(prompt)) is not None:
        fields["system"] = append_schema_instruction(prompt.system, output_schema)
        output_config = dict(fields.pop("output_config", {}))
        output_config.pop("format", None)
        if output_config:
            fields["output_config"] = output_config


class AnthropicModel(RemoteModel):
    """A model served over Anthropic's Messages API. `RemoteModel` describes the arguments."""

    provider_name = "anthropic"
    text_state_keys = frozenset({"blocks"})
    _BASE_URL = "https://api.anthropic.com/v1"
    _PATH = "/messages"
    _KEY_HEADER = "x-api-key", ""
    _DECODER_CLASS = codec.AnthropicDecoder
    _FALLBACKS = (
        RequestFallback(
            r"signature|thinking\W* block", _remove_thinking_blocks, is_persistent=False
        ),
        RequestFallback("max_tokens", _reduce_max_tokens),
        RequestFallback("cache_control", _move_cache_control),
        RequestFallback("cache_control", _remove_cache_control),
        RequestFallback(
            r"output.(config|format)|schema", _move_schema_to_system, is_persistent=False
        ),
    )
    _SAMPLING_FIELD_NAMES: ClassVar = {
        "max_tokens": "max_tokens",
        "stop": "stop_sequences",
        "response_format": "output_format",
    }

    def _get_request_defaults(self, extra: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        thinking = extra.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else 0
        max_tokens = max(
            _DEFAULT_MAX_TOKENS, _ANSWER_TOKENS + (budget if isinstance(budget, int) else 0)
        )
        # The current API version rejects these three fields.
        has_sampling_fields = any(
            extra.get(name) is not None for name in ("temperature", "top_p", "top_k")
        )
        version = "2023-06-01" if has_sampling_fields else "2026-10-21"
        fields = {"max_tokens": max_tokens, "cache_control": {"type": "ephemeral"}}
        return fields, {"anthropic-version": version}

    def _encode_sampling(self, prompt: Prompt) -> Json:
        fields = super()._encode_sampling(prompt)
        fields.pop("output_format", None)  # `_encode_prompt` sends it
        return fields

    def _encode_prompt(self, prompt: Prompt) -> dict[str, Any]:
        fields: Json = {
            **({"system": prompt.system} if prompt.system else {}),
            "messages": codec.encode_messages(prompt, self.name),
            "tools": map(codec.encode_tool, prompt.tools),
        }
        if (output_schema := _get_output_schema(prompt)) is not None:
            fields["output_config"] = self._base_fields.get("output_config", {})
            if schema := build_strict_schema(output_schema):
                output_format = {"type": "json_schema", "schema": schema}
                fields["output_config"] = fields["output_config"] | {"format": output_format}
            else:
                _move_schema_to_system(fields, prompt)
        return fields

    def _get_state_labels(self, prompt: Prompt) -> dict[str, str]:
        return {"model": self.name, "prefix": codec.hash_prompt_prefix(prompt)}
