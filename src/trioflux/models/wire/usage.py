"""Reading token counts from a `usage` object of Chat Completions or Responses."""

from typing import Any

from trioflux.core.messages import Usage

_CACHED_TOKEN_PATHS = (
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "prompt_cache_hit_tokens",
    "cache_read_input_tokens",
    "cached_tokens",
)
_REASONING_TOKEN_PATHS = (
    "completion_tokens_details.reasoning_tokens",
    "output_tokens_details.reasoning_tokens",
    "reasoning_tokens",
)


def get_token_count(fields: Any, *paths: str) -> int | None:
    """Return the first non-negative number at one of the dotted `paths` in `fields`, or None."""
    for path in paths:
        value = fields
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if type(value) in (int, float) and 0 <= value < 2**53:
            return int(value)
    return None


def update_usage(usage: Usage, fields: Any) -> None:
    """Write the cumulative counts in `fields` to `usage`, with reasoning counted once as output."""
    input_count = get_token_count(fields, "prompt_tokens", "input_tokens")
    output_count = get_token_count(fields, "completion_tokens", "output_tokens")
    if not (input_count or output_count):  # some servers send zeros until the last chunk
        return
    cached_count = get_token_count(fields, *_CACHED_TOKEN_PATHS)
    reasoning_count = get_token_count(fields, *_REASONING_TOKEN_PATHS)
    if input_count is not None and output_count is not None:
        total_count = get_token_count(fields, "total_tokens") or 0
        unreported_count = total_count - input_count - output_count
        if unreported_count == cached_count != reasoning_count:
            input_count += unreported_count  # a gateway that excludes cache reads from the input
        elif unreported_count > 0:  # Gemini and xAI include reasoning only in the total
            output_count += unreported_count
            reasoning_count = reasoning_count or unreported_count
        elif not total_count and reasoning_count and reasoning_count > output_count:
            output_count += reasoning_count
    if input_count is not None:
        usage.input_tokens = input_count
    if output_count is not None:
        usage.output_tokens = output_count
    if cached_count is not None:
        usage.cached_input_tokens = cached_count
    if reasoning_count is not None:
        usage.reasoning_tokens = reasoning_count
