"""OpenAI's Responses API, and the servers that are compatible with it."""
