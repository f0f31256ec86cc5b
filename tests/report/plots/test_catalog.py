from pathlib import Path

import pytest

from inspect_mrcr import (
    read_results,
    save_report,
)
from tests.report.helpers import write_log
from tests.support.running import run_cli


@pytest.mark.parametrize(("seed", "expected_files"), [(0, ["x-by-hops.svg"]), (1, [])])
def test_tables_share_hops_plot_only_when_nothing_else_differs(seed, expected_files):
    write_log("logs/a.eval", ["overflow"], provenance={"seed": 0, "hops": 8}, time="11:00")
    write_log("logs/b.eval", [{"score": 1, "depth": None}], provenance={"seed": 0}, needles=1)
    write_log("logs/c.eval", [1], provenance={"seed": seed, "hops": 2}, needles=1, time="10:00")
    paths = save_report(read_results("logs"), "x.svg")
    assert [path.name for path in paths if "hops" in path.name] == expected_files


def test_directory_gets_every_plot_with_title():
    write_log("logs/a.eval", [1, 0])
    arguments = ["--published", "--format=svg", "-o", "plots", "--title", "Our $5 model"]
    assert run_cli("report", "logs", *arguments).exit_code == 0
    plots = {path.stem: path.read_text() for path in Path("plots").glob("*.svg")}
    assert plots.keys() == {"mrcr", "mrcr-depth", "mrcr-needles", "mrcr-outcomes", "mrcr-published"}
    assert all("Our $5 model" in text for text in plots.values())


def test_length_and_outcomes_are_plotted_when_nothing_fit():
    write_log("logs/a.eval", ["overflow"])
    assert run_cli("report", "logs", "-o", "x.png").exit_code == 0
    assert {path.name for path in Path().glob("*.png")} == {"x.png", "x-outcomes.png"}
    assert Path("x.png").read_bytes().startswith(b"\x89PNG")
