"""Time and peak memory of indexing and running the largest inputs."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks import data
from benchmarks.measuring import ProcessMeasurement, Row, get_directory_size, time_statement
from benchmarks.runs import (
    IMPORT_STATEMENT,
    OPENAI_TASK,
    ensure_openai_files,
    get_distractors,
    index_openai_files,
    measure_openai_index,
    run_eval,
)
from benchmarks.server import run_chat_server


def measure(directory: Path) -> Iterator[Row]:
    """Yield the cost of indexing each publisher's format, and of a run on a slow server."""
    cache_directory = Path(os.environ["INSPECT_MRCR_CACHE"])
    openai_directory = ensure_openai_files(directory, row_count=800)
    shutil.rmtree(cache_directory, ignore_errors=True)
    yield _format_row("First index of 800 rows", measure_openai_index(openai_directory))

    csv_path = data.write_google(directory / "google", get_distractors(), 2**21, questions=310)
    initial_cache_bytes, csv_bytes = get_directory_size(cache_directory), csv_path.stat().st_size
    measurement = time_statement(
        IMPORT_STATEMENT, f"m.google_mrcr_v2(bins='2m', data={str(csv_path)!r})"
    )
    csv_path.unlink()
    compression_ratio = csv_bytes / (get_directory_size(cache_directory) - initial_cache_bytes)
    yield _format_row(
        f"Index of a {csv_bytes / 1e9:.1f} GB CSV, to 1/{compression_ratio:.0f} of its size",
        measurement,
    )

    with run_chat_server(delay=20) as (flags, _):
        selection = [
            index_openai_files(directory, row_count=800),
            "-Tbins=256k-1m",
            "-Tper_cell=30",
        ]
        measurement = run_eval(directory, OPENAI_TASK, *selection, *flags)
    yield _format_row("Run of 60 rows of 256K to 1M tokens, at 20 s per reply", measurement)


def _format_row(description: str, measurement: ProcessMeasurement) -> Row:
    """Return a table row with the time and peak memory of `measurement`."""
    return Row(description, f"{measurement.seconds:.0f} s, {measurement.gigabytes:.2f} GB")
