"""The benchmarks. `benchmarks/run` starts them, and docs/benchmarks.md describes the method."""
