import pytest

from inspect_mrcr import (
    compare,
    google_mrcr_v2,
    read_results,
)
from inspect_mrcr.errors import LogError
from tests.report.helpers import (
    FILE_DELIVERY,
    create_small_task,
    read_csv_report,
    read_run_names,
    render_logs,
    run_eval_with_tool,
    write_log,
)
from tests.support.running import run_eval
from tests.support.synthetic_data import get_google_file_name, make_google_rows, save_rows


def test_runs_have_separate_tables_when_seed_or_tools_differ():
    run_eval(create_small_task())
    run_eval(create_small_task(seed=1))
    run_eval_with_tool()
    assert len(read_run_names()) == 3
    text = render_logs()
    assert "table 1: seed 1 against 0." in text
    assert "table 1: tools think against none." in text


def test_runs_have_separate_tables_when_file_checksums_differ(tmp_path):
    for seed, upper_bound in enumerate((8192, 16384, 8192)):
        path = tmp_path / str(seed) / get_google_file_name(2, upper_bound)
        run_eval(google_mrcr_v2(needles=2, data=save_rows(path, make_google_rows(seed))))
    assert [len(group.runs[0].cells) for group in read_results("logs").tables] == [2, 1]
    assert "† There are too few conversations" in render_logs(details=True)


def test_runs_have_separate_tables_only_when_task_version_number_differs():
    for index, version in enumerate(("1-A", "1-B", "2-B")):
        write_log(f"logs/{index}.eval", [1], label=version, version=version)
    assert read_run_names() == [["1-A", "1-B"], ["2-B"]]
    assert "task version 2 against 1" in render_logs()
    with pytest.raises(LogError, match="task version 1 against 2"):
        compare("logs/0.eval", "logs/2.eval")


def test_runs_have_separate_tables_when_delivery_differs():
    write_log("logs/a.eval", {"8k": [1]})
    write_log("logs/b.eval", {"16k": [1]}, provenance=FILE_DELIVERY, time="10:00")
    assert read_run_names() == [["lab/m"], ["lab/m (delivery=file)"]]
    deliveries = {(row["table"], row["delivery"]) for row in read_csv_report("logs")}
    assert deliveries == {("1", "prompt"), ("2", "file")}


def test_usable_at_run_has_separate_table_from_plain_run():
    write_log("logs/a.eval", {"16k": [1]})
    write_log("logs/b.eval", {"8k": [1]}, task_args={"usable_at": "80%"})
    assert read_run_names() == [["lab/m"], ["lab/m"]]
