"""One turn's nursery. Start with `nursery.py`.

A token travels in one direction:
`turn.emit` → `channel` → `writer` (which commits it) → `broadcaster` → `reader` → the socket.
"""
