"""What lies between `Turn` and the channel: steps, tool calls and sub-agents."""
