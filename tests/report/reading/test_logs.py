import re
from pathlib import Path

import fsspec
import pytest
from inspect_ai import Task, task_with
from inspect_ai.log import EvalPlanStep
from inspect_ai.solver import generate

from inspect_mrcr import (
    compare,
    mrcr,
    mrcr_solver,
    read_results,
)
from inspect_mrcr.errors import LogError
from tests.report.helpers import (
    OFFICIAL_PROVENANCE,
    create_small_task,
    read_csv_report,
    read_run_names,
    render_logs,
    write_log,
)
from tests.support.running import run_cli, run_eval

DATASET_FUNCTIONS = ("load_openai_dataset", "load_google_dataset", "generate_dataset")
USER_SAMPLE = {"score": 1, "metadata": None}


def create_sample(score, task_version="1-C", **provenance):
    """Return a sample that records its own provenance and task version."""
    metadata = {"provenance": OFFICIAL_PROVENANCE | provenance, "task_version": task_version}
    return {"score": score, "metadata": metadata}


def write_composed_log(path, scores, **options):
    """Write the log of a user's own `Task`, whose header says nothing about the configuration."""
    steps = [EvalPlanStep(solver="inspect_mrcr/mrcr_solver")]
    return write_log(path, scores, task="mine", version=0, metadata={}, steps=steps, **options)


@pytest.fixture
def invalid_logs(tmp_path):
    valid_log = Path(run_eval(create_small_task()).location)
    (tmp_path / "logs" / "partial.eval").write_bytes(valid_log.read_bytes()[:900])
    (tmp_path / "notes.json").write_text("{}")
    (tmp_path / "empty").mkdir()
    other_log = run_eval(Task(name="other")).location
    return ["logs/partial.eval", "notes.json", "missing.eval", "empty", other_log]


def test_read_logs_raises_one_line_error_when_named_path_is_invalid(invalid_logs):
    for path in invalid_logs:
        with pytest.raises(LogError, match=re.escape(path)):
            read_results(path)
        result = run_cli("report", path)
        assert result.exit_code == 2
        assert result.stderr.count("\n") == 1


def test_read_logs_warns_when_directory_has_damaged_log(invalid_logs):
    result = run_cli("report", "logs")
    assert result.exit_code == 0
    assert "partial.eval is damaged" in result.stderr
    assert "partial.eval is damaged" in render_logs("markdown")


def test_read_logs_gives_same_rows_for_any_file_system_and_log_format():
    log = run_eval(create_small_task())
    fsspec.filesystem("memory").put_file(log.location, "/file_server/x.eval")
    run_eval(create_small_task(), log_format="json", log_dir="json")
    expected = read_csv_report(f"file://{log.location}")
    assert read_csv_report("memory://file_server") == expected
    assert read_csv_report("json") == expected


def test_read_logs_identifies_configuration_when_task_metadata_was_replaced():
    run_eval(create_small_task())
    run_eval(task_with(create_small_task(), metadata={"label": "mine"}))
    assert read_run_names() == [["mine", "mrcr/oracle"]]


@pytest.mark.parametrize("create_solver", [mrcr_solver, generate])
@pytest.mark.parametrize("context_window", [None, "16k"])
def test_composed_task_has_same_configuration_as_stock_task(create_solver, context_window):
    stock_task = create_small_task(context_window=context_window)
    base = create_small_task(context_window=context_window)
    composed_task = Task(
        dataset=base.dataset, setup=base.setup, solver=create_solver(), scorer=mrcr(), name="mine"
    )
    stock_log, composed_log = run_eval(stock_task), run_eval(composed_task)
    (group,) = read_results("logs").tables
    assert group.runs[0].settings == group.runs[1].settings
    assert [run.unscored for run in group.runs] == [0, 0]
    comparison = compare(stock_log.location, composed_log.location)
    assert comparison.overall.n == 3
    assert comparison.methods[0] == comparison.methods[1]


def test_composed_task_has_another_configuration_when_its_samples_differ():
    write_log("logs/stock.eval", [1], version="1-C")
    write_composed_log("logs/same.eval", [create_sample(1)], time="10:00")
    write_composed_log("logs/seed.eval", [create_sample(1, seed=1)], time="11:00")
    write_composed_log("logs/version.eval", [create_sample(1, "2-A")], time="12:00")
    assert [len(names) for names in read_run_names()] == [2, 1, 1]


def test_sample_provenance_overrides_task_metadata():
    write_log("logs/a.eval", [create_sample(1, seed=7)], provenance={"seed": 0})
    assert read_results("logs").tables[0].provenance.seed == 7


def test_provenance_has_union_of_files_when_samples_come_from_several():
    samples = [create_sample(1, files={"a": "1"}), create_sample(1, files={"b": "2"})]
    (group,) = read_results(write_composed_log("a.eval", samples)).tables
    assert group.provenance.files == {"a": "1", "b": "2"}
    assert len(group.runs[0].scored) == 2


def test_provenance_has_files_of_task_when_samples_record_none():
    write_log("logs/a.eval", [create_sample(1)], provenance={"files": {"a": "1"}})
    assert read_results("logs").tables[0].provenance.files == {"a": "1"}


@pytest.mark.parametrize(
    ("difference", "name"),
    [
        ({"seed": 1}, "seed"),
        ({"grader": "google"}, "grader"),
        ({"task_version": "2-A"}, "task version"),
        ({"files": {"a": "2"}}, "files"),
    ],
)
def test_log_is_split_into_finished_runs_when_it_has_several_configurations(difference, name):
    first_sample = create_sample(1, files={"a": "1"})
    path = write_composed_log(
        "a.eval", [first_sample, create_sample(0, **difference), first_sample]
    )
    runs = [run for group in read_results(path).tables for run in group.runs]
    assert read_run_names(path) == [["lab/m"], ["lab/m"]]
    assert [len(run.scored) for run in runs] == [2, 1]
    assert [run.compute_mean("exact") for run in runs] == [1, 0]
    assert [run.unscored for run in runs] == [0, 0]
    with pytest.raises(LogError, match=f"a.eval .* several eval configurations: {name}"):
        compare(write_composed_log("b.eval", [first_sample]), path)


def test_split_log_is_unfinished_only_in_configuration_whose_sample_failed():
    write_composed_log("logs/a.eval", [create_sample(1), create_sample("error", seed=1)])
    assert [group.runs[0].unscored for group in read_results("logs").tables] == [0, 1]


@pytest.mark.parametrize(
    "interrupted_samples",
    [
        [create_sample(1), create_sample(1, seed=1), "not_run"],
        [create_sample(1), "not_run", "not_run"],
        ["not_run"] * 3,
    ],
)
def test_split_log_is_unfinished_until_retry_runs_its_remaining_samples(interrupted_samples):
    write_composed_log("logs/a.eval", interrupted_samples, task_id="x")
    assert all(group.runs[0].unscored for group in read_results("logs").tables)
    samples = [create_sample(1), create_sample(1, seed=1), create_sample(1, seed=1)]
    write_composed_log("logs/retry.eval", samples, task_id="x", time="10:00")
    runs = [run for group in read_results("logs").tables for run in group.runs]
    assert [len(run.scored) for run in runs] == [1, 2]
    assert [run.unscored for run in runs] == [0, 0]


def test_read_logs_names_dataset_functions_when_named_log_has_no_sample_metadata():
    path = write_composed_log("a.eval", [USER_SAMPLE])
    with pytest.raises(LogError, match=r"a\.eval has no MRCR sample metadata") as caught:
        read_results(path)
    assert all(name in caught.value.message for name in DATASET_FUNCTIONS)
    assert "damaged" not in caught.value.message


def test_read_logs_warns_when_log_in_directory_has_no_sample_metadata():
    write_composed_log("logs/user.eval", [USER_SAMPLE])
    write_log("logs/stock.eval", [1])
    result = run_cli("report", "logs")
    assert result.exit_code == 0
    assert "user.eval has no MRCR sample metadata" in result.stderr
    assert all(name in result.stdout for name in DATASET_FUNCTIONS)
    assert "damaged" not in result.output
    assert read_run_names() == [["lab/m"]]


@pytest.mark.parametrize("user_sample_count", [0, 2])
def test_report_counts_left_out_samples_when_some_have_no_metadata(user_sample_count):
    write_composed_log("logs/a.eval", [create_sample(0)] + [USER_SAMPLE] * user_sample_count)
    row = read_results("logs").figures[0]
    assert row.n == 1
    assert row.value == 0
    assert row.unscored == 0
    expected_counts = ["2"] if user_sample_count else []
    assert re.findall(r"Left out (\d+) sample", render_logs()) == expected_counts


def test_read_logs_reports_log_as_damaged_when_sample_metadata_is_invalid():
    path = write_log("a.eval", [{"score": 1, "metadata": {"needles": "many"}}])
    with pytest.raises(LogError, match=r"a\.eval is damaged"):
        read_results(path)


def test_read_logs_accepts_sample_when_its_source_is_too_long_for_summary():
    write_log("logs/a.eval", [{"score": 1, "metadata": {"source": {"path": "x" * 2000}}}])
    assert read_results("logs").figures[0].value == 1
