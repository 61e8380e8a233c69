"""Tool definitions, argument validation and the execution of tool calls."""
