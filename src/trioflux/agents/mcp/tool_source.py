"""A tool source that provides the tools of an MCP server."""

import logging
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import attrs

from trioflux.agents.mcp.address import parse_address
from trioflux.agents.mcp.names import NameRegistry, sanitize_tool_name
from trioflux.agents.tools.base import (
    DEFAULT_TIMEOUT_SECONDS,
    Arguments,
    Tool,
    ToolNotRunError,
)
from trioflux.core.errors import ConfigError, InvalidRequest, format_missing_extra
from trioflux.session.turn import Turn
from trioflux.tasks.resources import Resources

if TYPE_CHECKING:
    from trioflux.agents.mcp.connection import McpConnection

logger = logging.getLogger("trioflux")


@attrs.frozen
class _ToolEntry:
    tool: Tool
    # Its names before any renaming. Approval patterns match them, so that none is bypassed.
    aliases: tuple[str, ...]


class McpServer:
    """The tools of an MCP server, for the `tools` of a `ModelAgent` or a `Toolbox`.

    Args:
        address: The server's URL, or the command that starts it, as a string or a list of words.
        needs_approval: True for all tools, or tool names and patterns such as `write_*`.
        headers: HTTP headers for a URL.
        env: Environment variables for a command, which does not inherit this process's secrets.
        prefix: Prepended to each tool's name. Names that still collide get `_2`, `_3` and so on.
        timeout_seconds: The time limit per call.
        start_seconds: The time limit for connecting and listing the tools.

    Raises:
        ConfigError: If the `mcp` extra is not installed or `address` is invalid.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        needs_approval: bool | str | Iterable[str] = False,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        prefix: str = "",
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
        start_seconds: float = 60,
    ) -> None:
        if find_spec("mcp") is None:
            raise ConfigError(f"McpServer {format_missing_extra('mcp')}")
        self._address = parse_address(address, headers or {}, env or {})
        if isinstance(needs_approval, bool):
            needs_approval = ["*"] if needs_approval else []
        self._approval_policy = _ApprovalPolicy(needs_approval)
        self._prefix = prefix
        self._timeout_seconds = timeout_seconds
        self._start_seconds = start_seconds
        self._entries: list[_ToolEntry] | None = None
        self._is_stale = False
        self._name_registry = NameRegistry()

    def __repr__(self) -> str:
        return f"McpServer({self._address.label!r})"

    async def tools(self, resources: Resources) -> Sequence[Tool]:
        """Return the tools that the server last listed, so an outage fails only calls.

        The first call connects, through `resources`. Raises `ConfigError` if that fails, or if a
        `needs_approval` pattern matches no tool.
        """
        return [entry.tool for entry in await self._get_entries(resources)]

    async def _get_entries(self, resources: Resources) -> list[_ToolEntry]:
        if self._entries is None:
            await self._get_connection(resources)
        elif self._is_stale:
            self._is_stale = False
            try:
                connection = await self._get_connection(resources)
                await connection.refresh_tools()
                self._update_entries(connection)
            except ConfigError as error:
                logger.warning("the list of tools was not refreshed: %s", error)
            except BaseException:  # this turn was stopped, so the next one refreshes
                self._is_stale = True
                raise
        return self._approval_policy.apply(self._entries or ())

    def _mark_stale(self) -> None:
        self._is_stale = True

    async def _get_connection(self, resources: Resources) -> "McpConnection":
        connection = await resources.get(self._open_connection)
        if connection.lost.is_set():
            await connection.closed.wait()
            connection = await resources.get(self._open_connection)
        return connection

    @asynccontextmanager
    async def _open_connection(self) -> AsyncIterator["McpConnection"]:
        from trioflux.agents.mcp.connection import open_connection  # the SDK is slow to import

        async with open_connection(
            self._address, self._start_seconds, self._mark_stale
        ) as connection:
            self._update_entries(connection)
            yield connection

    def _update_entries(self, connection: "McpConnection") -> None:
        preferred_names = {
            tool.name: sanitize_tool_name(self._prefix + tool.name) for tool in connection.tools
        }
        # A valid name has priority, and the server's order does not matter.
        keys = sorted(preferred_names, key=lambda name: (name != sanitize_tool_name(name), name))
        assigned = self._name_registry.assign_names({key: preferred_names[key] for key in keys})
        names = dict(zip(keys, assigned, strict=True))
        self._entries = [
            _ToolEntry(
                Tool(
                    names[remote_tool.name],
                    remote_tool.description or "",
                    remote_tool.input_schema,
                    run=partial(self._run_tool, remote_tool.name),
                    check=partial(_validate_arguments, remote_tool.input_schema),
                    timeout_seconds=self._timeout_seconds,
                ),
                (remote_tool.name, preferred_names[remote_tool.name]),
            )
            for remote_tool in connection.tools
        ]

    async def _run_tool(self, name: str, turn: Turn, arguments: Arguments) -> Any:
        from trioflux.agents.mcp.connection import McpSessionExpired

        try:
            with suppress(McpSessionExpired):
                return await (await self._get_connection(turn.resources)).call_tool(name, arguments)
            return await (await self._get_connection(turn.resources)).call_tool(name, arguments)
        except ConfigError as error:
            logger.error("the tool %r was not run: %s", name, error)
            raise ToolNotRunError(
                "The tool's server is unavailable, so the call was not run."
            ) from None


class McpServers:
    """Several servers with shared approval patterns, for `--mcp` and `--mcp-needs-approval`."""

    def __init__(self, addresses: Iterable[str | McpServer], needs_approval: Iterable[str]) -> None:
        self._servers = [
            address if isinstance(address, McpServer) else McpServer(address)
            for address in addresses
        ]
        self._approval_policy = _ApprovalPolicy(needs_approval)
        self._name_registry = NameRegistry()

    async def tools(self, resources: Resources) -> Sequence[Tool]:
        entries = {
            (index, entry.tool.name): entry
            for index, server in enumerate(self._servers)
            for entry in await server._get_entries(resources)
        }
        names = self._name_registry.assign_names({key: key[1] for key in entries})
        renamed = [
            entry
            if name == entry.tool.name
            else _ToolEntry(attrs.evolve(entry.tool, name=name), (*entry.aliases, entry.tool.name))
            for entry, name in zip(entries.values(), names, strict=True)
        ]
        return [entry.tool for entry in self._approval_policy.apply(renamed)]


class _ApprovalPolicy:
    def __init__(self, patterns: str | Iterable[str]) -> None:
        self._patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self._is_validated = False

    def apply(self, entries: Sequence[_ToolEntry]) -> list[_ToolEntry]:
        # A misspelled pattern would let its tool run without approval.
        for pattern in [] if self._is_validated else self._patterns:
            if pattern != "*" and not any(_matches_pattern(entry, pattern) for entry in entries):
                names = ", ".join(entry.tool.name for entry in entries) or "none"
                raise ConfigError(
                    f"needs_approval pattern {pattern!r} matches none of the MCP tools: {names}"
                )
        self._is_validated = True
        return [
            _ToolEntry(attrs.evolve(entry.tool, needs_approval=True), entry.aliases)
            if any(_matches_pattern(entry, pattern) for pattern in self._patterns)
            else entry
            for entry in entries
        ]


def _matches_pattern(entry: _ToolEntry, pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in (entry.tool.name, *entry.aliases))


def _validate_arguments(schema: dict[str, Any], arguments: Arguments) -> Arguments:
    import jsonschema  # type: ignore[import-untyped]
    import referencing

    try:
        # With an empty registry, a `$ref` to another host is never fetched.
        validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        errors = validator(schema, registry=referencing.Registry()).iter_errors(arguments)
        best_error = jsonschema.exceptions.best_match(errors)
    except Exception:  # the server validates against a schema that jsonschema cannot apply
        return arguments
    if best_error:
        raise InvalidRequest(
            f"invalid arguments at {best_error.json_path}: {best_error.message[:500]}"
        )
    return arguments
