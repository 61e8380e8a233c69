"""The command-line options that select and configure the agent."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import click
import httpx
import msgspec

from trioflux.agents.mcp.tool_source import McpServer, McpServers
from trioflux.agents.model_agent import DEFAULT_MAX_STEPS, ModelAgent
from trioflux.agents.tools.base import Tool, ToolSource
from trioflux.agents.tools.toolbox import DEFAULT_MAX_RESULT_BYTES
from trioflux.core.errors import ConfigError
from trioflux.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel
from trioflux.models.http.remote_model import RemoteModel
from trioflux.models.responses.chat_fields import CHAT_ONLY_FIELDS
from trioflux.session.turn import Agent

F = TypeVar("F", bound=Callable[..., Any])

_MODEL_CLASSES: dict[str, Callable[..., RemoteModel]] = {
    "openai": OpenAIModel,
    "responses": OpenAIResponsesModel,
    "anthropic": AnthropicModel,
}


class _LineSeparatedString(click.types.StringParamType):
    """A repeatable option whose environment variable has one value per line."""

    envvar_list_splitter = "\n"


# No option has a click default, so that build_agent can detect which ones were provided.
_OPTIONS = [
    click.option("--model", metavar="NAME", help="Serve the built-in agent on this model."),
    click.option("--base-url", metavar="URL", help="The model's server, up to and including /v1."),
    click.option(
        "--api",
        type=click.Choice(list(_MODEL_CLASSES), case_sensitive=False),
        help="The API of the model's server; openai is Chat Completions.  "
        "[default: responses on OpenAI's host, else openai]",
    ),
    click.option("--system", metavar="TEXT", help="The system prompt."),
    click.option(
        "--tools",
        metavar="MODULE",
        multiple=True,
        help="Give the model every @trioflux.tool in this module. Repeatable.",
    ),
    click.option(
        "--mcp",
        metavar="URL|COMMAND",
        type=_LineSeparatedString(),
        multiple=True,
        help="Give the model this MCP server's tools. Repeatable.",
    ),
    click.option(
        "--mcp-prefix",
        metavar="PREFIX",
        multiple=True,
        help="A prefix for an MCP server's tool names. Give one for each --mcp, in the same order.",
    ),
    click.option(
        "--mcp-needs-approval",
        metavar="TOOL",
        multiple=True,
        help="Require approval for this MCP tool: a name, or a pattern with *. Repeatable.",
    ),
    click.option(
        "--attachments",
        metavar="MODULE:FUNCTION",
        help="An async function that turns an attachment's id into text or an image.",
    ),
    click.option(
        "--model-field",
        metavar="NAME=VALUE",
        type=_LineSeparatedString(),
        multiple=True,
        help="A field for each request to the model, such as temperature=0.2. Repeatable.",
    ),
    click.option(
        "--model-header",
        metavar="NAME:VALUE",
        type=_LineSeparatedString(),
        multiple=True,
        help="A header for each request to the model. Repeatable.",
    ),
    click.option(
        "--model-retries",
        type=int,
        help="Retries of a model call after a temporary failure.  [default: 2]",
    ),
    click.option(
        "--model-idle-seconds",
        type=float,
        help="Timeout for the model's next event.  [default: 300]",
    ),
    click.option(
        "--max-steps",
        type=int,
        help=f"Maximum model calls per turn.  [default: {DEFAULT_MAX_STEPS}]",
    ),
    click.option(
        "--max-result-bytes",
        type=int,
        help=f"Size at which a tool's result is truncated.  [default: {DEFAULT_MAX_RESULT_BYTES}]",
    ),
]


def agent_options(command: F) -> F:
    """Add the options that `build_agent` takes to a click command."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def build_agent(target: str | None = None, **options: Any) -> Agent:
    """Return the agent at `target`, a `ModelAgent` if `options` has a model, or else the demo.

    `target` has the form MODULE:AGENT. Raises `ConfigError` if it cannot be loaded, or if
    `options` are invalid or conflict with it.
    """
    provided = _filter_provided(**options)
    flags = ", ".join(f"--{name.replace('_', '-')}" for name in provided)
    if target:
        if provided:
            raise ConfigError(
                f"only the built-in agent takes {flags}: remove either that or {target}"
            )
        return _load_user_agent(target)
    if "model" in provided:
        return _build_model_agent(**provided)
    if provided:
        raise ConfigError(f"--model NAME is needed with {flags}")
    from trioflux.agents.demo import agent  # its tools import pydantic

    return agent


def _filter_provided(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, (), [], "")}


def _build_model_agent(
    model: str,
    base_url: str | None = None,
    api: str | None = None,
    tools: Sequence[str] = (),
    mcp: Sequence[str] = (),
    mcp_prefix: Sequence[str] = (),
    mcp_needs_approval: Sequence[str] = (),
    attachments: str | None = None,
    model_field: Sequence[str] = (),
    model_header: Sequence[str] = (),
    model_retries: int | None = None,
    model_idle_seconds: float | None = None,
    **agent_kwargs: Any,
) -> ModelAgent:
    fields = _parse_pairs("--model-field", model_field, "=")
    remote_model = _MODEL_CLASSES[api or _select_api(base_url, fields)](
        model,
        base_url=base_url,
        extra={name: _parse_field_value(name, text) for name, text in fields.items()},
        headers=_parse_pairs("--model-header", model_header, ":"),
        **_filter_provided(max_retries=model_retries, idle_seconds=model_idle_seconds),
    )
    if remote_model.endpoint.missing_key:
        raise ConfigError(
            f"{remote_model.endpoint.missing_key}. For another server, give --base-url"
        )
    loader = _import_attribute(attachments, "MODULE:FUNCTION") if attachments else None
    if loader and not _is_async(loader):
        raise ConfigError(f"{attachments} must be an `async def` of an id and the turn")
    # A tool that one module imports from another is still one tool.
    tools_by_id = {id(tool): tool for module in tools for tool in _load_module_tools(module)}
    if mcp_needs_approval and not mcp:
        raise ConfigError("--mcp is needed with --mcp-needs-approval")
    servers = _build_mcp_servers(mcp, mcp_prefix)
    tool_sources = [McpServers(servers, mcp_needs_approval)] if mcp else []
    return ModelAgent(
        remote_model,
        tools=[*tools_by_id.values(), *tool_sources],
        attachments=loader,
        **agent_kwargs,
    )


def _select_api(base_url: str | None, field_names: Iterable[str]) -> str:
    """Return the API to use without `--api`. OpenAI's current models need Responses for tools."""
    try:
        url = httpx.URL((base_url or "https://api.openai.com/v1").strip())
    except httpx.InvalidURL:
        return "openai"  # the model reports the error
    path = url.path.rstrip("/")
    needs_chat = path.endswith("/chat/completions") or CHAT_ONLY_FIELDS.intersection(field_names)
    if path.endswith("/responses") or (url.host.endswith("api.openai.com") and not needs_chat):
        return "responses"
    return "openai"


def _build_mcp_servers(addresses: Sequence[str], prefixes: Sequence[str]) -> list[McpServer]:
    addresses = list(filter(str.strip, addresses))
    if prefixes and len(prefixes) != len(addresses):
        raise ConfigError(
            f"there are {len(prefixes)} --mcp-prefix and {len(addresses)} --mcp options: "
            "give one prefix for each server, or '' for a server without one"
        )
    return [
        McpServer(address, prefix=prefix)
        for address, prefix in zip_longest(addresses, prefixes, fillvalue="")
    ]


def _parse_pairs(flag: str, entries: Sequence[str], separator: str) -> dict[str, str]:
    pairs = {}
    for entry in filter(str.strip, entries):
        name, has_separator, value = entry.partition(separator)
        if not has_separator or not name.strip():  # omit the entry, which may be a secret
            raise ConfigError(f"{flag} takes NAME{separator}VALUE")
        pairs[name.strip()] = value.strip()
    return pairs


def _parse_field_value(name: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        if text.startswith(("{", "[", '"')):
            raise ConfigError(f"--model-field {name}: {error}") from error
        return text


def _load_module_tools(name: str) -> list[Tool | ToolSource]:
    values = vars(_import_module(name)).values()
    tools = [value for value in values if isinstance(value, Tool)]
    if not tools:
        raise ConfigError(f"the module {name!r} has no function decorated with @trioflux.tool")
    return list(tools)


def _load_user_agent(target: str) -> Agent:
    agent = _import_attribute(target, "MODULE:AGENT")
    if inspect.isasyncgenfunction(agent):
        raise ConfigError(f"{target} yields: an agent calls `await turn.emit(text)` instead")
    if not _is_async(agent):
        raise ConfigError(f"{target} is not an agent, which is an `async def agent(turn)`")
    try:
        inspect.signature(agent).bind(None)
    except TypeError:
        raise ConfigError(f"{target} must take one argument, the turn") from None
    return cast(Agent, agent)


def _is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def _import_attribute(target: str, expected_format: str) -> Any:
    module, _, path = target.rpartition(":")
    if not module or not path:
        raise ConfigError(f"expected {expected_format}, not {target!r}")
    value: Any = _import_module(module)
    for name in path.split("."):
        if not hasattr(value, name):
            raise ConfigError(f"the module {module!r} has no {path!r}")
        value = getattr(value, name)
    return value


def _import_module(name: str) -> ModuleType:
    """Import a module by name or file path, searching the current directory too."""
    search_directories = [os.getcwd()]
    if name.endswith(".py") or "/" in name:
        file = Path(name).resolve()
        search_directories.append(str(file.parent))
        name = file.name.removesuffix(".py")
    for directory in search_directories:
        if directory not in sys.path:
            sys.path.insert(0, directory)
    not_found_error = ConfigError(
        f"there is no module {name!r} in {search_directories[-1]}, and none installed"
    )
    if not all(name.split(".")):
        raise not_found_error
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise not_found_error from None
        raise  # an import inside the module failed; keep its traceback
