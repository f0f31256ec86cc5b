import math
from pathlib import Path

import pytest
from inspect_ai.log import EvalPlanStep

from tests.report.helpers import FILE_DELIVERY, create_figure, get_footnote, write_log


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def get_points(figure, marker="o"):
    """Return the points of a curve in the first panel. Curves use the markers `o`, `s`, ..."""
    line = next(line for line in figure.axes[0].lines if line.get_marker() == marker)
    return [tuple(point) for point in line.get_xydata()]


def test_marker_is_hollow_only_when_some_but_not_all_samples_fit():
    write_log("logs/a.eval", {"4k": [0.5], "16k": [1, "overflow"], "32k": ["overflow"]})
    (axes,) = create_figure("length").axes
    hollow_lines = [line for line in axes.lines if line.get_markerfacecolor() == "white"]
    assert [line.get_xydata().tolist() for line in hollow_lines] == [[[16384, 100]]]


def test_line_spans_bin_that_was_not_run_and_has_gap_where_no_sample_fit():
    write_log("logs/a.eval", {"8k": [1], "32k": [0.5], "64k": ["overflow"], "128k": [0]})
    x_values, y_values = zip(*get_points(create_figure("length")), strict=True)
    assert x_values == (8192, 32768, 65536, 131072)
    assert y_values == pytest.approx((100, 50, math.nan, 0), nan_ok=True)


@pytest.mark.parametrize(
    ("bin_label", "only", "expected_models"),
    [
        ("256k", (), ["GPT-5.5 (xhigh)", "Claude Opus 4.7"]),
        ("1m", (), ["GPT-6 Astra (maximum at any effort)", "Claude Opus 4.7"]),
        ("1m", ("5.5", "5.4"), ["GPT-5.5 (xhigh)", "GPT-5.4 (xhigh)"]),
    ],
)
def test_length_plot_draws_newest_model_of_each_vendor_unless_few_are_selected(
    bin_label, only, expected_models
):
    write_log("logs/a.eval", {bin_label: [0.8]})
    figure = create_figure("length", published=True, only=only)
    assert get_legend_labels(figure) == ["m", *expected_models, "chance"]
    assert len(get_footnote(figure).splitlines()) <= 3
    assert "a subset" in get_footnote(figure).replace("\n", " ")


def test_length_plot_draws_user_references_before_bundled_references():
    write_log("logs/a.eval", {"1m": [0.8]})
    Path("mine.csv").write_text(
        "model,dataset,needles,statistic,bin,value\nGPT-mine,openai_mrcr_v2,8,pointwise,1m,0.5"
    )
    labels = get_legend_labels(create_figure("length", published=True, reference="mine.csv"))
    assert labels[1:3] == ["GPT-mine", "GPT-6 Astra (maximum at any effort)"]


@pytest.mark.parametrize(("run_count", "interval_count"), [(3, 3), (4, 0)])
def test_footnote_replaces_intervals_when_there_are_over_three_runs(run_count, interval_count):
    for index in range(run_count):
        write_log(f"logs/{index}.eval", [1] * 10, label=index)
    figure = create_figure("length")
    assert len(figure.axes[0].collections) == interval_count
    # Ten perfect samples have an interval of about 69% to 100%, so the margin is 30-odd points.
    assert ("±3" in get_footnote(figure)) == (interval_count == 0)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"steps": [EvalPlanStep(solver="react")]}, "m (solver=react)"),
        ({"provenance": FILE_DELIVERY}, "m (delivery=file)"),
    ],
)
def test_tokens_plot_is_drawn_when_solver_or_delivery_differs(options, name):
    write_log("logs/a.eval", [{"score": 0.9, "usage": {"input_tokens": 6000}}])
    write_log(
        "logs/b.eval", [{"score": 0.5, "usage": {"input_tokens": 700}}], time="10:00", **options
    )
    figure = create_figure("tokens")
    assert get_legend_labels(figure) == ["m", name, "chance"]
    # Curves are shifted by up to 2%, so that their intervals do not overlap.
    assert get_points(figure, "o") == [(pytest.approx(6000, rel=0.02), 90)]
    assert get_points(figure, "s") == [(pytest.approx(700, rel=0.02), 50)]
    low, high = figure.axes[0].get_xlim()
    assert low < 700 < 6000 < high


def test_tokens_plot_is_omitted_when_only_model_differs():
    for model in ("m", "n"):
        write_log(f"logs/{model}.eval", [{"score": 1, "usage": {"input_tokens": 700}}], model=model)
    assert create_figure("tokens") is None


def test_hops_plot_connects_runs_only_when_model_and_settings_match():
    write_log("logs/1.eval", [0.9])
    provenance = {"hops": 4, "official": False}
    write_log("logs/4.eval", [0.5], provenance=provenance, time="10:00")
    assert get_points(create_figure("by-hops")) == [(1, 90), (4, 50)]
    write_log("logs/4.eval", [0.5], provenance=provenance, model_args={"dtype": "int4"})
    assert create_figure("by-hops") is None


def test_needle_count_plot_is_drawn_only_when_bin_has_several_counts():
    write_log("logs/a.eval", {"8k": [0.9]}, needles=2)
    write_log("logs/b.eval", {"16k": [0.1]}, needles=4)
    assert create_figure("by-needles") is None
    write_log("logs/c.eval", {"8k": [0.5]}, needles=8)
    assert get_points(create_figure("by-needles")) == [(2, 90), (8, 50)]
