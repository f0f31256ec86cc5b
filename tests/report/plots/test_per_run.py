from tests.report.helpers import create_figure, write_log


def test_depth_plot_labels_bin_with_coverage_when_some_samples_did_not_fit():
    write_log("logs/a.eval", {"4k": [0.5], "16k": [1, "overflow"], "32k": ["overflow"]})
    labels = [label.get_text() for label in create_figure("depth").axes[0].get_xticklabels()]
    assert labels == ["4k", "8k", "16k\n50% fit", "32k\n0% fit"]


def test_depth_plot_distinguishes_empty_square_from_score_of_0():
    write_log("logs/a.eval", [{"score": 0, "depth": 0.1}])
    (axes,) = create_figure("depth").axes
    assert axes.images[0].get_array().tolist() == [[0], [None], [None], [None], [None]]
    assert axes.texts[0].get_text() == "0"
    assert axes.patch.get_hatch()


def test_needles_plot_has_row_of_percentages_for_each_target_needle():
    samples = [{"score": 0, "ordinal": 1, "needle_given": ordinal} for ordinal in (2, 2, 2, None)]
    write_log("logs/a.eval", samples, needles=2)
    matrix = create_figure("needles").axes[0].images[0].get_array().tolist()
    assert matrix == [[0, 75, 25], [None] * 3]
