"""The measured programs. Each runs in its own process, pinned to the server core."""
