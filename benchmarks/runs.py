"""Running `inspect eval` on the synthetic data that the benchmarks share."""

import os
import shutil
from functools import cache
from pathlib import Path

from inspect_ai.log import EvalLog, list_eval_logs, read_eval_log

from benchmarks import data
from benchmarks.measuring import ProcessMeasurement, run_program, time_statement

OPENAI_TASK = "inspect_mrcr/openai_mrcr_v2"
GOOGLE_TASK = "inspect_mrcr/google_mrcr_v2"
PLAIN_TASK = os.path.relpath(Path(__file__).with_name("plain_task.py")) + "@plain"
# The `setup` argument of `time_statement`, for statements that refer to the package as `m`.
# The package's own imports are lazy, so this also imports the entry point, as Inspect does.
IMPORT_STATEMENT = "import inspect_mrcr as m, inspect_mrcr._registry"


@cache
def get_distractors() -> list[data.Distractor]:
    """Return as many distinct turns as OpenAI's 2-needle files have."""
    return data.make_distractors(data.OPENAI_DISTINCT_TURNS)


def ensure_openai_files(directory: Path, row_count: int) -> Path:
    """Return a subdirectory with `row_count` 2-needle rows, and write them if it does not exist.

    The rows are divided equally among OpenAI's eight bins.
    """
    data_directory = directory / f"openai-{row_count}"
    if not data_directory.exists():
        data.write_openai(data_directory, get_distractors(), needles=2, per_cell=row_count // 8)
    return data_directory


def measure_openai_index(data_path: Path) -> ProcessMeasurement:
    """Measure building `openai_mrcr_v2` on `data_path`, which indexes it into the cache."""
    return time_statement(IMPORT_STATEMENT, f"m.openai_mrcr_v2(data={str(data_path)!r})")


def index_openai_files(directory: Path, row_count: int) -> str:
    """Write and index the files of `ensure_openai_files`, and return the flag that selects them."""
    data_directory = ensure_openai_files(directory, row_count)
    measure_openai_index(data_directory)
    return f"-Tdata={data_directory}"


def read_successful_log(log_directory: Path, header_only: bool = True) -> EvalLog:
    """Read the latest log in `log_directory`.

    Raises:
        RuntimeError: If its status is not `success`.
    """
    log = read_eval_log(list_eval_logs(str(log_directory))[0], header_only=header_only)
    if log.status != "success":
        raise RuntimeError(f"{log.eval.task} ended with status {log.status}: {log.error}")
    return log


def run_eval(
    directory: Path, task: str, *flags: object, without: str | None = None
) -> ProcessMeasurement:
    """Run and measure `task`, logging to `directory/logs`, which is emptied first.

    `without` names an optimisation in `without.py` to disable.
    """
    log_directory = directory / "logs"
    shutil.rmtree(log_directory, ignore_errors=True)
    program = ["python", "-m", "benchmarks.without", without] if without else ["inspect"]
    measurement = run_program(
        *program, "eval", task, "--display=none", "--log-dir", log_directory, *flags
    )
    read_successful_log(log_directory)
    return measurement
