"""The plain text protocol of `/chat`."""
