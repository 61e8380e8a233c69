"""The routes of the chat page and the browser SDK."""
