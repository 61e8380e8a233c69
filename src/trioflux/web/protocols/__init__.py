"""One package per wire protocol: a codec with no I/O, and its routes."""
