"""The benchmarks of docs/benchmarks.md. Each is a module that exits with 1 on a missed target."""
