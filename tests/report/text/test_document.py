import random

import pytest
from rich.cells import cell_len

from inspect_mrcr.report.text.document import Note, TextTable, render_terminal
from tests.report.helpers import write_log
from tests.support.paths import REPOSITORY
from tests.support.running import run_cli

PROSE = "word " * 30 + "or --flag"


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)


def test_report_fits_one_screen_with_whole_names_for_six_models_and_eight_bins(terminal):
    names = [f"Family-{index}-Maverick-17B-Instruct" for index in range(6)]
    sample = {"score": 1, "usage": {"input_tokens": 123_456, "total_cost": 1.5}}
    scores = {label: [sample] for label in "8k 16k 32k 64k 128k 256k".split()}
    scores |= {"512k": [sample, "overflow"], "1m": ["overflow"]}
    for name in names:
        write_log(f"logs/{name}.eval", scores, model=f"vllm/lab/{name}")
    lines = run_cli("report", "logs").output.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 80
    for name in names:
        assert sum(line.startswith(f"{name} ") for line in lines) >= 2


@pytest.mark.parametrize("seed", range(30))
def test_table_fits_80_columns_with_every_cell_whole_and_in_order(seed):
    rng = random.Random(seed)
    header = ["model", *(f"column {index}" for index in range(rng.randint(1, 10)))]
    rows = [
        [
            rng.choice("x模") * rng.randint(1, 40),
            *(f"{rng.uniform(0, 100):.1f}" for _ in header[1:]),
        ]
        for _ in range(5)
    ]
    text = render_terminal([TextTable(header, rows)])
    assert max(map(cell_len, text.splitlines())) <= 80
    body = text.rpartition("─")[2]
    assert body.split() == [cell for row in rows for cell in row]
    assert len({cell_len(line) for line in body.splitlines() if "." in line}) == 1


def test_table_has_blank_line_before_published_rows():
    table = TextTable(["model", "8k"], [["ours", "1.0"], ["[b]:x:", "0.5"]], published_row_count=1)
    assert render_terminal([table]).splitlines()[2:] == ["ours    1.0", "", "[b]:x:  0.5"]


def test_note_is_wrapped_only_when_styled_and_not_command(terminal):
    command = "Run with: " + "-M name=value " * 9
    assert len(render_terminal([Note(PROSE)], styled=True).splitlines()) == 2
    assert len(render_terminal([Note(command)], styled=True).splitlines()) == 1
    assert len(render_terminal([Note(PROSE)]).splitlines()) == 1


def test_text_table_is_wrapped_in_terminal(terminal):
    text = render_terminal(
        [TextTable(["check", "result"], [["x", PROSE]], label_column_count=2)], styled=True
    )
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("word") == 30


def test_piped_report_is_wrapped_only_when_columns_is_set(monkeypatch):
    def get_max_line_length():
        return max(map(len, run_cli("report", REPOSITORY / "logs").output.splitlines()))

    assert get_max_line_length() > 80
    monkeypatch.setenv("COLUMNS", "80")
    assert get_max_line_length() <= 80
