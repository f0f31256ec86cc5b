"""A full run against a server that replies immediately, compared with the plain task."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Row, get_directory_size
from benchmarks.runs import OPENAI_TASK, PLAIN_TASK, index_openai_files, run_eval
from benchmarks.server import run_chat_server


def measure(directory: Path) -> Iterator[Row]:
    """Yield the time, peak memory and log size of both tasks, at 80 and 400 rows."""
    for row_count in (80, 400):
        data_flag = index_openai_files(directory, row_count)
        with run_chat_server() as (flags, _):
            plain_run = run_eval(directory, PLAIN_TASK, data_flag, *flags)
            plain_log_megabytes = get_directory_size(directory / "logs") / 1e6
            mrcr_run = run_eval(directory, OPENAI_TASK, data_flag, *flags)
            mrcr_log_megabytes = get_directory_size(directory / "logs") / 1e6
        for quantity, unit, digits, mrcr_value, plain_value in [
            ("Time", "s", 0, mrcr_run.seconds, plain_run.seconds),
            ("Peak memory", "GB", 2, mrcr_run.gigabytes, plain_run.gigabytes),
            ("Log size", "MB", 0, mrcr_log_megabytes, plain_log_megabytes),
        ]:
            yield Row(
                f"{quantity}, {row_count} rows",
                f"{plain_value / mrcr_value:.2f} times less: {mrcr_value:.{digits}f} {unit} "
                f"against {plain_value:.{digits}f} {unit}",
            )
