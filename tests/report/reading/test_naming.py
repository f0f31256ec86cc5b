import pytest

from inspect_mrcr import (
    read_results,
)
from inspect_mrcr.errors import ParameterError
from tests.report.helpers import find_markdown_rows, read_csv_report, render_logs, write_log
from tests.support.running import run_cli


def get_pointwise_scores(*arguments):
    rows = read_csv_report(*arguments)
    return {row["model"]: row["value"] for row in rows if row["statistic"] == "pointwise"}


@pytest.mark.parametrize(
    ("first_options", "second_options", "expected_names"),
    [
        ({}, {}, ["lab/m (2026-01-05 09:00 UTC)", "lab/m (2026-01-05 10:30 UTC)"]),
        ({"label": "fp16"}, {"label": 4}, ["fp16", "4"]),
        ({"label": "x"}, {"label": "x", "model": "lab/n"}, ["x (lab/m)", "x (lab/n)"]),
        ({"tags": ["ci", "old"]}, {"tags": ["ci", "new"]}, ["lab/m (old)", "lab/m (new)"]),
        ({}, {"time": "09:00"}, ["lab/m #1", "lab/m #2"]),
        ({}, {"model_args": {"cache_dtype": "fp8"}}, ["lab/m", "lab/m (cache_dtype=fp8)"]),
    ],
)
def test_runs_get_distinct_names_when_they_answered_same_samples(
    first_options, second_options, expected_names
):
    write_log("logs/a.eval", [1, 1], **first_options)
    write_log("logs/b.eval", [0, 0], **{"time": "10:30", **second_options})
    assert get_pointwise_scores("logs") == dict(zip(expected_names, ["1.0", "0.0"], strict=True))


@pytest.mark.parametrize(
    ("models", "label", "expected_names"),
    [
        (["openai/a", "hf/lab/b"], None, {"a", "b"}),
        (["openai/a", "azure/a", "azure/b"], None, {"openai/a", "azure/a", "b"}),
        (["hf/x/a", "hf/y/a"], None, {"x/a", "y/a"}),
        (["openai/a"], "a", {"a", "openai/a"}),
        (["openai/a"], "x/y", {"a", "x/y"}),
    ],
)
def test_prefix_is_dropped_only_when_name_stays_unique(models, label, expected_names):
    for index, model in enumerate(models):
        write_log(f"logs/{index}.eval", [1], model=model)
    if label:
        write_log("logs/labelled.eval", [1], label=label)
    rows = find_markdown_rows(render_logs("markdown"), "")
    assert {row[0] for row in rows} - {"model", ":--"} == expected_names
    assert {row["model"] for row in read_csv_report("logs")} == {*models, label} - {None}


def test_rename_accepts_short_or_full_name_and_keeps_model_in_methods_line():
    write_log("logs/a.eval", [1], model="lab/a")
    write_log("logs/b.eval", [0], model="lab/b")
    arguments = ["logs", "--rename", "a", "b", "--rename", "lab/b", "lab/Ours (t=0)"]
    assert get_pointwise_scores(*arguments) == {"b": "1.0", "lab/Ours (t=0)": "0.0"}
    text = run_cli("report", *arguments, "--details").stdout
    assert "lab/Ours (t=0) " in text
    assert "Methods: lab/b on" in text


@pytest.mark.parametrize(
    ("rename", "reported_names"),
    [({"c": "x"}, "'c'.*'a'; 'b'"), ({"a": " "}, "'a' is empty"), ({"a": "b"}, "named 'b'")],
)
def test_rename_raises_when_name_is_unknown_empty_or_taken(rename, reported_names):
    for name in "ab":
        write_log(f"logs/{name}.eval", [1], model=f"lab/{name}")
    with pytest.raises(ParameterError, match=reported_names):
        read_results("logs", rename=rename)
