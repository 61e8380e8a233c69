"""The MCP client, which gives an agent the tools of an MCP server."""
