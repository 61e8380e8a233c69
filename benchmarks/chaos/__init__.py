"""A chaos test: three nodes behind nginx under seeded faults, with an audit of every frame."""
