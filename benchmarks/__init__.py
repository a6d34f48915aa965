"""Speed and memory targets. Run each module with `python -m benchmarks.NAME`, with nothing else running."""
