"""The MCP server, which exposes the agent as a tool."""
