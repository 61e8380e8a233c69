"""Runs agents that are written for asyncio inside a Trio turn."""
