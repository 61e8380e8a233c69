"""The HTTP client that all remote models share."""
