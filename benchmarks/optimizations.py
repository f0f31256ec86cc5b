"""What each of the runtime's optimisations saves: the same run with and without it."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import data
from benchmarks.measuring import Row, get_directory_size, time_statement
from benchmarks.runs import (
    GOOGLE_TASK,
    IMPORT_STATEMENT,
    OPENAI_TASK,
    get_distractors,
    index_openai_files,
    run_eval,
)
from benchmarks.server import run_chat_server


def measure(directory: Path) -> Iterator[Row]:
    """Yield the time, peak memory and log size of each run."""
    google_path = data.write_google(directory / "google", get_distractors(), 2**23, questions=16)
    # This indexes the file into the cache, so that the measured runs exclude indexing.
    time_statement(IMPORT_STATEMENT, f"m.google_mrcr_v2(bins='8m', data={str(google_path)!r})")
    cases = [
        (
            "80 rows",
            [OPENAI_TASK, index_openai_files(directory, row_count=80)],
            ["deferred_messages"],
        ),
        (
            "16 samples of 8M tokens",
            [GOOGLE_TASK, "-Tbins=8m", f"-Tdata={google_path}"],
            ["garbage_collection", "timer_cleanup"],
        ),
    ]
    with run_chat_server() as (flags, _):
        for name, arguments, optimizations in cases:
            for disabled_optimization in (None, *optimizations):
                result = run_eval(directory, *arguments, *flags, without=disabled_optimization)
                log_megabytes = get_directory_size(directory / "logs") / 1e6
                yield Row(
                    f"{name}, without {disabled_optimization}" if disabled_optimization else name,
                    f"{result.seconds:.1f} s, {result.gigabytes:.2f} GB, "
                    f"a log of {log_megabytes:.0f} MB",
                )
    google_path.unlink()
