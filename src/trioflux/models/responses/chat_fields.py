"""Translating request fields of Chat Completions to the Responses API."""

from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]

CHAT_ONLY_FIELDS = frozenset(
    {"seed", "stop", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs"}
    | {"audio", "modalities", "prediction", "web_search_options", "functions", "function_call"}
)
"""The fields of Chat Completions that OpenAI's Responses API has no equivalent of."""


def translate_chat_fields(extra: Mapping[str, Any]) -> Json:
    """Return `extra`, with each field of Chat Completions in its form for the Responses API."""
    fields = dict(extra)
    if fields.get("n") == 1:
        del fields["n"]
    if isinstance(options := fields.get("stream_options"), dict) and "include_usage" in options:
        del fields["stream_options"]  # usage is always sent
    for name in ("max_completion_tokens", "max_tokens"):
        if name in fields:
            fields.setdefault("max_output_tokens", fields.pop(name))
    if (effort := fields.pop("reasoning_effort", None)) is not None:
        fields["reasoning"] = {"effort": effort, **(fields.get("reasoning") or {})}
    if (verbosity := fields.pop("verbosity", None)) is not None:
        fields["text"] = {"verbosity": verbosity, **(fields.get("text") or {})}
    if (text_format := fields.pop("response_format", None)) is not None:
        fields["text"] = {"format": _flatten_variant(text_format), **(fields.get("text") or {})}
    if "tool_choice" in fields:
        fields["tool_choice"] = _flatten_variant(fields["tool_choice"])
    if isinstance(fields.get("tools"), list):
        fields["tools"] = [_flatten_variant(tool) for tool in fields["tools"]]
    return fields


def _flatten_variant(value: Any) -> Any:
    """Return `{"type": T, T: {…}}` as `{"type": T, …}`, and any other `value` unchanged."""
    if isinstance(value, dict) and isinstance(inner := value.get(str(value.get("type"))), dict):
        return {"type": value["type"], **inner}
    return value
