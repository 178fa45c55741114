"""`make gpu-report`: the GPU tests and benchmarks within a time budget, and one file that says how they went."""
