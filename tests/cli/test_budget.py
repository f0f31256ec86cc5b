import re
import shlex

import pytest

from tests.cli.test_plan import get_total_row
from tests.support.running import run_cli
from tests.support.synthetic_data import make_google_rows, save_rows


def parse_eval_command(output):
    """Return the task and the -T flags of the `inspect eval` command that ends `output`."""
    program, subcommand, *arguments = shlex.split(output.strip().splitlines()[-1])
    assert f"{program} {subcommand}" == "inspect eval"
    return arguments


def get_planned_cost(*arguments):
    total_row = get_total_row(run_cli("plan", *arguments).stdout)
    return float(total_row.split()[-1].lstrip("≥"))


def get_sample_count(output):
    return int(get_total_row(output).split()[1])


def increment_per_cell(arguments):
    return [
        re.sub(r"(?<=per_cell=)\d+", lambda match: str(int(match[0]) + 1), argument)
        for argument in arguments
    ]


def test_budget_is_guaranteed_only_when_surcharge_is_known():
    command = ["plan", "fresh_mrcr", "-Tbins=256k", "--input-price=0.1", "--budget=1"]
    without_surcharge = run_cli(*command).stdout
    with_surcharge = run_cli(*command, "--long-price=100k:5").stdout
    assert "may exceed 1.00" in without_surcharge
    assert "within" not in without_surcharge
    assert "within 1.00" in with_surcharge
    # Every prompt is above 100k tokens, so the surcharge makes each sample cost 5 times as much.
    sample_ratio = get_sample_count(without_surcharge) / get_sample_count(with_surcharge)
    assert sample_ratio == pytest.approx(5, rel=0.15)


@pytest.mark.parametrize(("bins", "budget"), [("8k", 40), ("8k,512k", 90)])
def test_budget_prints_command_of_largest_affordable_run(bins, budget):
    prices = ["--input-price=30", "--output-price=100", "--token-ratio=1.1", "--long-price=200k:2"]
    result = run_cli("plan", "fresh_mrcr", f"-Tbins={bins}", f"--budget={budget}", *prices)
    arguments = parse_eval_command(result.stdout)
    assert "±" in get_total_row(result.stdout)
    assert get_planned_cost(*arguments, *prices) <= budget
    assert get_planned_cost(*increment_per_cell(arguments), *prices) > budget


@pytest.fixture
def data_path(tmp_path):
    """A file with 20 rows in the 16k bin and 4 in a longer one. Its name needs shell quoting."""
    rows = [*make_google_rows(0, groups=10, pairs=100), *make_google_rows(1, pairs=200)]
    return save_rows(tmp_path / "my rows.csv", rows)


def test_budget_command_keeps_cells_and_window_when_task_is_data_file(data_path):
    result = run_cli("plan", data_path, "--window=16k", "--input-price=100", "--budget=4")
    arguments = parse_eval_command(result.stdout)
    # One cache write of 16,000 tokens costs 2.00, and each read about 0.16, so a budget of 4 pays
    # for one write and 12 reads. The 4 longer rows exceed the window and cost nothing.
    assert "per_cell=13" in arguments
    assert "context_window=16384" in arguments
    assert get_planned_cost(*arguments, "--input-price=100") <= 4
    assert get_sample_count(run_cli("plan", *arguments).stdout) == 13 + 4
    assert "--cache-write 1" in result.stdout


def test_budget_selects_every_row_when_budget_exceeds_total_cost(data_path):
    result = run_cli("plan", data_path, "--input-price=1", "--budget=1000")
    assert get_sample_count(result.stdout) == 24
