"""Data types, codecs and pure record changes. Nothing in this package does I/O."""
