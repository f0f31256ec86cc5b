"""Benchmarks of inspect_mrcr against a plain Inspect task. Run `python -m benchmarks`."""
