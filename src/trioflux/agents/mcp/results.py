"""Converting the result of an MCP tool to what a model receives."""

from typing import Any

import msgspec
from mcp import types

from trioflux.agents.tools.base import ToolError
from trioflux.core.encoding import encode_json


def convert_result(result: types.CallToolResult) -> Any:
    """Return `result` as text or JSON. Raises `ToolError` if it reports a failure."""
    texts, structured = list(map(_format_content, result.content)), result.structured_content
    text = "\n".join(texts)
    if structured is not None and not (text or result.is_error):
        return structured
    if structured is not None and not _is_duplicate(structured, texts):
        text = f"{text}\n{encode_json(structured).decode()}".lstrip("\n")
    if result.is_error:
        raise ToolError(text or "The tool failed.")
    return text


def _is_duplicate(structured: Any, texts: list[str]) -> bool:
    """Most servers also serialize `structured` as text. The Python SDK wraps it in `result`."""
    values = list(map(_parse_json, texts))
    candidates = [*values, *texts, values, texts]
    return any(structured in (candidate, {"result": candidate}) for candidate in candidates)


def _parse_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


def _format_content(content: types.ContentBlock) -> str:
    match content:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"{content.name}: {content.uri}"
    return f"({content.type} content, which cannot be shown)"
