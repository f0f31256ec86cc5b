"""Scoring saved replies, compared with a live run on a server that replies immediately."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import data
from benchmarks.measuring import ProcessMeasurement, Row, run_program
from benchmarks.runs import OPENAI_TASK, get_distractors, read_successful_log
from benchmarks.server import REPLY_PASSAGE, run_chat_server
from inspect_mrcr import openai_mrcr_v2
from inspect_mrcr.samples import read_task_samples
from tests.support.file_layouts import make_batch_line, make_chat_completion

_FILE_BINS = ((8192, 16384), (32768, 65536))


def measure(directory: Path, row_count: int = 2400) -> Iterator[Row]:
    """Yield the cost of a report, and of scoring replies that are matched by id or by prompt."""
    data_directory = directory / f"openai-short-{row_count}"
    # There are 12 cells: 3 needle counts in 4 bins.
    for needles in (2, 4, 8):
        data.write_openai(data_directory, get_distractors(), needles, row_count // 12, _FILE_BINS)
    batch_path, rollouts_path = directory / "batch-output.jsonl", directory / "rollouts.jsonl"
    _write_replies(data_directory, batch_path, rollouts_path)

    def run_all_samples(
        log_directory: Path, program: str, *arguments: object
    ) -> ProcessMeasurement:
        """Run and measure a command, and check that its log has every sample."""
        flags = [f"-Tdata={data_directory}", f"--log-dir={log_directory}"]
        measurement = run_program(program, *arguments, *flags)
        completed_count = read_successful_log(log_directory).results.completed_samples
        if completed_count != row_count:
            raise RuntimeError(f"{log_directory} has {completed_count} samples, not {row_count}.")
        return measurement

    log_root = directory / f"replies-logs-{row_count}"
    with run_chat_server() as (server_flags, _):
        live_run = run_all_samples(log_root / "live", "inspect", "eval", OPENAI_TASK, *server_flags)
    report = run_program("inspect-mrcr", "report", log_root / "live")
    yield Row(
        f"Report on {row_count:,} samples", f"{report.seconds:.1f} s, {report.gigabytes:.2f} GB"
    )
    for match_key, path in [("id", batch_path), ("whole prompt", rollouts_path)]:
        score_run = run_all_samples(
            log_root / path.stem, "inspect-mrcr", "score", "openai_mrcr_v2", path, "--name=m"
        )
        path.unlink()
        yield Row(
            f"Score {row_count:,} saved replies of up to 64K tokens, matched by {match_key}, "
            "against a live run",
            f"{score_run.seconds / live_run.seconds:.2f}x the time "
            f"({score_run.seconds:.0f} s against {live_run.seconds:.0f} s), "
            f"{score_run.gigabytes:.2f} GB against {live_run.gigabytes:.2f} GB",
        )


def _write_replies(data_directory: Path, batch_path: Path, rollouts_path: Path) -> None:
    """Write the reply that the live server gives to each sample, in two files.

    `batch_path` identifies each sample by its id, and `rollouts_path` by its whole prompt.
    """
    with batch_path.open("w") as batch_file, rollouts_path.open("w") as rollouts_file:
        for spec in read_task_samples(openai_mrcr_v2(data=str(data_directory))).specs:
            usage = {"prompt_tokens": spec.tokens, "completion_tokens": 400}
            response = make_chat_completion(spec.prefix + REPLY_PASSAGE, usage=usage)
            messages = [{"role": role, "content": text} for role, text in spec.load()]
            print(json.dumps(make_batch_line(spec.id, response)), file=batch_file)
            print(json.dumps({"messages": messages, "response": response}), file=rollouts_file)
