import pytest

from tests.report.helpers import create_figure, get_footnote, write_log


def test_ranking_uses_longest_bin_with_score_and_labels_each_point():
    write_log("logs/a.eval", {"256k": [1], "512k": [0.85], "1m": ["overflow"]})
    write_log("logs/b.eval", {"256k": [1]}, label="short")
    figure = create_figure("published", published=True)
    (axes,) = figure.axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names[2:5] == ["GPT-5.6 Terra", "m", "GPT-5.5 (xhigh)"]
    # 85 is the run's score at 512k. The others are the 512k rows of `published_figures.csv`.
    expected_values = [100, 91.5, 89.6, 85, 81.5, 57.5]
    assert [line.get_xdata()[0] for line in axes.lines] == pytest.approx(expected_values)
    assert [text.get_position()[0] for text in axes.texts] == pytest.approx(expected_values)
    assert [float(text.get_text()) for text in axes.texts] == expected_values
    assert "No score at 512k: short." in get_footnote(figure)
