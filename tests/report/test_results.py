import math
import re
from pathlib import Path

import pytest

from inspect_mrcr import (
    compare,
    openai_mrcr_v2,
    read_results,
    render,
    save_report,
)
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.report.plots.score_curves import plot_likelihood
from inspect_mrcr.stats.likelihood import RECOVERY
from tests.report.helpers import (
    LIKELIHOOD_OVERFLOW,
    create_likelihood_sample,
    create_small_task,
    find_markdown_rows,
    get_footnote,
    read_csv_report,
    read_run_json,
    render_logs,
    write_likelihood_log,
    write_log,
)
from tests.support.completions import CompletionsServer
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import find_row, get_metrics, run_cli, run_eval
from tests.support.synthetic_data import make_openai_row, save_rows


def get_values(*arguments):
    """Return the CSV report's non-empty values, by statistic and bin."""
    rows = read_csv_report(*arguments)
    return {(row["statistic"], row["bin"]): float(row["value"]) for row in rows if row["value"]}


def test_statistics_match_hand_computed_values_when_some_samples_do_not_fit(tmp_path):
    # There are four rows in each of the bins 8k, 16k and 32k. The scores are 1, 1, 1, 1 at 8k, and
    # 0, 0, 1 and one overflow at 16k. All four rows overflow at 32k.
    rows = [
        make_openai_row(f"{pairs}/{seed}", pairs=pairs)
        for pairs in (30, 70, 150)
        for seed in range(4)
    ]

    def get_reply(call):
        row = find_row(call, rows)
        index = rows.index(row)
        return Reply("No idea." if index in (4, 5) else row["answer"], is_overflow=index >= 7)

    task = openai_mrcr_v2(data=save_rows(tmp_path / "rows.parquet", rows))
    with ScriptedServer(get_reply).serve() as server:
        log = run_eval(task, **server.get_eval_options())
    values = get_values("logs")
    assert values == pytest.approx(
        {
            ("pointwise", "8k"): 1,
            ("pointwise", "16k"): 1 / 3,
            ("cumulative", "8k"): 1,
            ("cumulative", "16k"): 5 / 8,
            ("cumulative", "32k"): 5 / 12,
            # Overflows count as 0, so the bins' means are 1, 0.25 and 0. The trapezoids are 8k and
            # 16k wide.
            ("auc", "16k"): (1 + 0.25) / 2,
            ("auc", "32k"): (8 * (1 + 0.25) / 2 + 16 * 0.25 / 2) / 24,
            ("usable_context", "8k"): 8192,
        }
    )
    pointwise_rows = read_results("logs").figures[:3]
    assert [row.n for row in pointwise_rows] == [4, 4, 4]
    assert [row.n_fit for row in pointwise_rows] == [4, 3, 0]
    assert get_metrics(log)["2n-auc-32k"] == values["auc", "32k"]
    assert ("usable_context", "16k") in get_values("logs", "--threshold=0.25")
    text = render_logs(details=True)
    assert "Outcomes: exact 5, other 2, overflow 5." in text
    assert f"Tokens used: input {log.stats.model_usage[log.eval.model].input_tokens:,}" in text
    assert "no fit" in text


def test_usable_context_is_fraction_of_first_bin_when_relative():
    write_log("logs/a.eval", {"8k": [0.5], "16k": [0.45], "32k": [0.3]})
    assert get_values("logs")["usable_context", ""] == 0
    assert get_values("logs", "--relative")["usable_context", "16k"] == 16384
    text = run_cli("report", "logs", "--relative", "--threshold=0.6", "--format=markdown").stdout
    assert "60% of the first bin's score" in text
    assert find_markdown_rows(text, "m")[-1][-1] == "≥32k"


def test_usable_context_is_absent_when_control_is_needles_only():
    write_log("logs/a.eval", {"8k": [1], "16k": [1]}, provenance={"control": "needles_only"})
    assert "usable_context" not in {row["statistic"] for row in read_csv_report("logs")}
    assert "Only the needles were sent" in render_logs()


def test_cumulative_score_excludes_bins_below_8k():
    write_log("logs/a.eval", {"2k": [0], "8k": [1], "16k": [0.5]})
    values = get_values("logs")
    assert values["pointwise", "2k"] == 0
    assert values["cumulative", "16k"] == 0.75


def test_likelihood_rows_match_metrics_of_log(data):
    with CompletionsServer("vllm").serve() as server:
        log = run_eval(openai_mrcr_v2(data=data, mode="likelihood"), **server.get_eval_options())
    rows, metrics = read_results("logs", published=True).figures, get_metrics(log)
    assert [row.statistic for row in rows] == ["bits_per_byte", "choice", "recovery"]
    for row in rows:
        name = f"2n-8k-{row.statistic}"
        assert row.value == pytest.approx(metrics[name])
        assert row.ci_low == pytest.approx(metrics[f"{name}-ci_low"])
        assert row.ci_high == pytest.approx(metrics[f"{name}-ci_high"])


def test_recovery_has_reason_and_no_value_in_every_format_when_withheld():
    path = write_likelihood_log(
        "logs/a.eval",
        {
            "2k": [create_likelihood_sample(1), create_likelihood_sample(3), LIKELIHOOD_OVERFLOW],
            "4k": [create_likelihood_sample(2, needles_only_bits=5)],
            "8k": [LIKELIHOOD_OVERFLOW],
        },
    )
    results = read_results(path)
    rows = [row for row in results.figures if row.statistic == "recovery"]
    assert [row.value for row in rows] == [pytest.approx(0.75), None, None]
    assert [bool(row.withheld) for row in rows] == [False, True, False]
    text = render(results, "markdown")
    assert re.search(r"0\.750[^|]*\| withheld \| no fit \|", text)
    assert "2/3" in text
    assert f"Recovery is withheld for 2n-4k, because {rows[1].withheld}" in text
    assert "NaN" not in render(results, "json")
    figure = plot_likelihood(results, results.tables[0])
    plotted_values = list(figure.axes[2].lines[0].get_ydata())
    assert plotted_values == pytest.approx([0.75, math.nan, math.nan], nan_ok=True)
    assert "withheld for 2n-4k" in get_footnote(figure)
    assert save_report(results, "x.svg") == [Path("x.svg")]
    differences = compare(path, path).by_statistic[RECOVERY]
    assert [name for name in differences if hasattr(differences[name], "value")] == [
        "2n-2k",
        "overall",
    ]


def test_search_reports_usable_context_and_no_score():
    log = run_eval(
        create_small_task(bins="4k-32k", per_cell=10, usable_at=0.8, context_window="8k")
    )
    assert len(log.samples) < 20
    (row,) = read_results("logs", threshold=0.1).figures
    assert row.statistic == "usable_context"
    assert row.value == 8192
    assert row.unscored == 0
    assert row.usable_at == 0.8
    for format in ("table", "html"):
        text = render_logs(format, details=True)
        assert "the usable context is 8k" in text
        assert f"{len(log.samples)} of 30 samples" in text
        assert "at most 5%" in text
        assert not re.search("nfinished|Mean|cumulative|<img", text)
    assert read_run_json()["search"]["tokens_sent"] > 0


@pytest.mark.parametrize(
    ("options", "reported_text"),
    [
        ({}, "--published"),
        ({"only": "gpt"}, "--only gpt .* --published"),
        ({"published": True, "only": "gtp"}, "--only gtp .* GPT-4.1"),
        ({"published": True, "threshold": 80}, "threshold=80"),
    ],
)
def test_read_results_raises_when_options_are_invalid(options, reported_text):
    with pytest.raises(ParameterError, match=reported_text):
        read_results(**options)
