"""Retrying a rejected prompt with fewer messages."""
