"""OpenAI's chat completions API, and the servers that are compatible with it."""
