"""The service as an ASGI app that another app mounts, on Trio or on asyncio."""
