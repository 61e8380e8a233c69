"""Scheduling, stopping and recovering turns, and the public `Runtime` and `Session`."""
