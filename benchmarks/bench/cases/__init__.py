"""The benchmark cases. Each takes a running server and a size, and returns a `Measurement`.

The function `measure_stop_idle` is the case `stop-idle`, and its docstring is the table title.
"""
