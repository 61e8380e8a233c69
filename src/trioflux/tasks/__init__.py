"""Trio building blocks that know nothing about sessions."""
