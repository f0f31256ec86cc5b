import pytest

from inspect_mrcr import (
    compare,
)
from inspect_mrcr.errors import LogError
from tests.report.helpers import FILE_DELIVERY, create_small_task, run_eval_with_tool, write_log
from tests.support.running import run_cli, run_eval


def test_compare_raises_when_runs_cannot_be_paired():
    baseline, with_tool = run_eval(create_small_task()).location, run_eval_with_tool().location
    for candidate, reported_cause in [
        (run_eval(create_small_task(seed=1)).location, "seed 0 against 1"),
        (run_eval(create_small_task(dialect="google")).location, "grader openai against google"),
        (run_eval(create_small_task(bins="16k")).location, "no scored sample"),
        (with_tool, "--across-tools"),
        ("logs", "logs has 4 runs"),
    ]:
        with pytest.raises(LogError, match=reported_cause):
            compare(baseline, candidate)
    assert run_cli("compare", baseline, with_tool, "--across-tools").exit_code == 0


@pytest.mark.parametrize(("name", "value"), [("control", "reshuffled"), ("hops", 4)])
def test_control_field_may_differ_only_with_across_controls(name, value):
    baseline = write_log("a.eval", {"8k": [0], "16k": [1, 1, 0]})
    control = write_log("b.eval", {"16k": [1, 0]}, provenance={name: value, "official": False})
    with pytest.raises(LogError, match="--across-controls"):
        compare(baseline, control, across_tools=True)
    text = run_cli("compare", baseline, control, "--across-controls").stdout
    assert f"B: lab/m ({name}: {value})" in text
    assert "B is 50.0 points below A on 2 shared samples" in text


def test_delivery_may_differ_only_with_across_tools():
    baseline, agent = write_log("a.eval", [1]), write_log("b.eval", [1], provenance=FILE_DELIVERY)
    with pytest.raises(LogError, match="--across-tools"):
        compare(baseline, agent, across_controls=True)
    comparison = compare(baseline, agent, across_tools=True)
    assert comparison.b.run.name == "lab/m (delivery: file, tools: code)"


def test_compare_raises_when_run_is_search():
    plain = write_log("a.eval", [1] * 10)
    search = write_log("b.eval", [1] * 10, task_args={"usable_at": "80%"})
    for baseline in (plain, search):
        with pytest.raises(LogError, match=r"b\.eval is a search with usable_at"):
            compare(baseline, search, max_drop=0.5)
