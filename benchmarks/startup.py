"""The time before a request: importing the package, building a task, composing a conversation."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.measuring import Row, time_statement
from benchmarks.runs import IMPORT_STATEMENT
from inspect_mrcr import fresh_mrcr
from inspect_mrcr.samples import SampleSpec, read_task_samples


def measure(directory: Path) -> Iterator[Row]:
    """Yield the time of each step."""
    seconds = median(
        time_statement("import inspect_ai", IMPORT_STATEMENT).seconds for _ in range(5)
    )
    yield Row("Importing the entry point, after `inspect_ai`", f"{seconds:.2f} s")
    for control in ("none", "needles_only", "reshuffled"):
        seconds = time_statement(
            IMPORT_STATEMENT, f"m.fresh_mrcr(bins='4k-1m', control={control!r})"
        ).seconds
        yield Row(f"Building 800 generated samples, control={control}", f"{seconds:.1f} s")
    # The first load fills the generator's caches, so it is not timed.
    read_task_samples(fresh_mrcr(bins="1m", per_cell=1)).specs[0].load()
    for bin_label in ("1m", "8m"):
        specs = read_task_samples(fresh_mrcr(bins=bin_label, per_cell=3, seed=1)).specs
        seconds = median(_time_load(spec) / spec.tokens * 1e6 for spec in specs)
        yield Row(f"Composing a million tokens, in the `{bin_label}` bin", f"{seconds:.2f} s")


def _time_load(spec: SampleSpec) -> float:
    """Return the seconds that loading the conversation of `spec` takes."""
    start_time = perf_counter()
    spec.load()
    return perf_counter() - start_time
