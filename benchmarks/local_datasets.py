"""Peak memory of indexing a local JSON Lines or Arrow dataset, at two sizes."""

import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from benchmarks import data
from benchmarks.measuring import Row
from benchmarks.runs import measure_openai_index

# The approximate number of rows of the 1m bin in one gigabyte.
_ROWS_PER_GIGABYTE = 250
# A batch of this many rows is near the 2 GB limit of an Arrow string array.
_ARROW_BATCH_ROWS = 400


def measure(directory: Path, max_gigabytes: float = 3) -> Iterator[Row]:
    """Yield each format's peak memory and time, at `max_gigabytes` and at a tenth of it."""
    distractors = data.make_distractors(5000)
    for suffix, write_rows in [(".jsonl", _write_json_lines), (".arrow", _write_arrow)]:
        path, results = directory / f"dataset{suffix}", []
        for gigabytes in (max_gigabytes / 10, max_gigabytes):
            rng = random.Random(f"copy{suffix}/{gigabytes}")
            row_count = round(gigabytes * _ROWS_PER_GIGABYTE)
            rows = (
                data.make_openai_row(rng, distractors, needles=2, upper_bound=2**20)
                for _ in range(row_count)
            )
            write_rows(path, rows)
            measurement = measure_openai_index(path)
            results.append(
                f"{measurement.gigabytes:.2f} GB for a file of {path.stat().st_size / 1e9:.1f} GB "
                f"({measurement.seconds:.0f} s)"
            )
            path.unlink()
        yield Row(f"Peak memory, first index of a local {suffix} dataset", ", ".join(results))


def _write_json_lines(path: Path, rows: Iterator[dict]) -> None:
    """Write `rows` as JSON Lines, with each prompt as a list of messages."""
    with path.open("w") as file:
        for row in rows:
            print(json.dumps({**row, "prompt": json.loads(row["prompt"])}), file=file)


def _write_arrow(path: Path, rows: Iterator[dict]) -> None:
    """Write `rows` as the `datasets` library does: an Arrow stream of very large batches."""
    batch = pa.RecordBatch.from_pylist(list(islice(rows, _ARROW_BATCH_ROWS)))
    with pa.ipc.new_stream(path, batch.schema) as writer:
        while batch.num_rows:
            writer.write_batch(batch)
            batch = pa.RecordBatch.from_pylist(list(islice(rows, _ARROW_BATCH_ROWS)))
