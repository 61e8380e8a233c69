"""Connections and the worker process: the only code that uses private parts of Hypercorn or Quart.

`worker.install_worker` is the single point of installation. Everything else is a subclass that the
worker instantiates. `docs/server.md` describes the faults that the comments label A to E.
"""
