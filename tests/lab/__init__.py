"""Real ssh hosts in namespaces, for the tests and the benchmarks."""
