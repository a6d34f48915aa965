"""Why training is slow or big. `stacks`, `clock`, `operators` and `allocations` run in users' processes."""
