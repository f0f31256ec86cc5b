import pytest

from inspect_mrcr.console import format_count, track_progress


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0, "sample"), "0 samples"),
        ((1, "sample"), "1 sample"),
        ((1200, "sample"), "1,200 samples"),
        ((1, "reply", "replies"), "1 reply"),
        ((2, "reply", "replies"), "2 replies"),
    ],
)
def test_format_count_uses_plural_unless_count_is_1(arguments, expected):
    assert format_count(*arguments) == expected


def test_track_progress_yields_items_and_writes_only_to_stderr(capsys):
    assert list(track_progress(["a", "b"], "Reading [rows]")) == ["a", "b"]
    output = capsys.readouterr()
    assert output.out == ""
    assert "Reading [rows]" in output.err
