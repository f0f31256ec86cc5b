import csv
from statistics import median

import pytest
import tiktoken

from inspect_mrcr import LongPrice, Prices, fresh_mrcr, google_mrcr_v2, plan
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.samples import read_task_samples
from tests.support.paths import CASES_DIRECTORY
from tests.support.running import run_cli
from tests.support.synthetic_data import make_google_rows, save_rows


def get_total_row(output):
    return next(line for line in output.splitlines() if line.startswith("total"))


def test_plan_counts_fitting_samples_and_cache_reads_when_conversation_is_shared(tmp_path):
    rows = [*make_google_rows(0, groups=50, pairs=100), *make_google_rows(1, pairs=200)]
    path = save_rows(tmp_path / "rows.csv", rows)
    total = plan(google_mrcr_v2(needles=2, data=path), window="16k").total
    # The first conversation has 100 rows of 16,000 tokens, and the second has 4 rows of 32,000.
    assert total.samples == 104
    assert total.fit == 100
    assert total.input_tokens == 100 * 16_000
    assert total.cost(Prices(input=2), cached=False) == pytest.approx(3.2)
    # Each prompt costs 0.032 uncached. One is written to the cache, and 99 are read from it.
    expected_cached_cost = 0.032 * (1.25 + 99 * 0.1)
    assert total.cost(Prices(input=2), cached=True) == pytest.approx(expected_cached_cost, rel=0.03)
    result = run_cli("plan", path, "--window=16k", "--input-price=2")
    # The cost appears in the 16k cell's row and in the total row.
    assert result.stdout.count("≥3.20 ") == 2


def test_plan_has_binomial_margin_and_no_cache_saving_when_prompts_are_unique():
    total = plan(fresh_mrcr(bins="8k", per_cell=100)).total
    # The standard error of 100 independent samples at a score of 50% is 0.5 / sqrt(100).
    assert total.margin == pytest.approx(1.96 * 0.5 / 10, abs=0.003)
    assert total.cost(Prices(3, 15), cached=True) == total.cost(Prices(3, 15), cached=False) > 0


@pytest.mark.parametrize(
    ("flags", "expected_texts"),
    [
        ("--long-price=272k", ["--long-price", "272k:2"]),
        ("--long-price=272k:0.5", ["--long-price", "272k:0.5"]),
        ("--token-ratio=15", ["token_ratio=15", "1.15"]),
        ("--token-ratio=nan", ["token_ratio=nan", "1.15"]),
        ("--reasoning-tokens=-1", ["reasoning_tokens=-1"]),
        ("--input-price=nan", ["--input-price", "nan"]),
        ("--input-price=free", ["--input-price", "free", "2.50"]),
        ("--budget=5", ["--budget 5", "--input-price"]),
        ("--budget=0.07 --input-price=3", ["--budget 0.07", "-T bins=8k,16k."]),
    ],
)
def test_plan_command_exits_2_when_option_is_invalid(flags, expected_texts):
    result = run_cli("plan", "fresh_mrcr", "-Tper_cell=1", *flags.split())
    assert result.exit_code == 2
    for text in expected_texts:
        assert text in result.stderr


def test_plan_command_accepts_amounts_with_dollar_sign():
    command = ["plan", "fresh_mrcr", "-Tbins=8k"]
    result = run_cli(*command, "--input-price=$5", "--output-price=$30", "--budget=$0.50")
    assert result.exit_code == 0
    expected = run_cli(*command, "--input-price=5", "--output-price=30", "--budget=0.50")
    assert result.stdout == expected.stdout


def test_plan_scales_tokens_window_and_surcharge_by_token_ratio(tmp_path):
    path = save_rows(tmp_path / "rows.csv", make_google_rows(0, groups=1, pairs=100))
    task = google_mrcr_v2(needles=2, data=path)
    # The task has 2 samples of 16,000 tokens, which are 18,400 tokens at a ratio of 1.15.
    unscaled_total = plan(task).total
    scaled_total = plan(task, token_ratio=1.15, reasoning_tokens="2k").total
    assert unscaled_total.input_tokens == 2 * 16_000
    assert scaled_total.input_tokens == 2 * 18_400
    assert scaled_total.output_tokens == pytest.approx(
        1.15 * unscaled_total.output_tokens + 2 * 2048, abs=1
    )
    assert plan(task, window=18_000).total.fit == 2
    assert plan(task, window=18_000, token_ratio=1.15).total.fit == 0
    # Only the scaled prompts exceed 17,000 tokens, so only their price is doubled.
    prices = Prices(input=1, long=LongPrice(tokens=17_000, input=2, output=2))
    assert unscaled_total.cost(prices, cached=False) == pytest.approx(0.032)
    assert scaled_total.cost(prices, cached=False) == pytest.approx(0.0736)


def test_plan_raises_parameter_error_when_token_ratio_is_zero():
    with pytest.raises(ParameterError, match="token_ratio=0"):
        plan(fresh_mrcr(bins="8k", per_cell=1), token_ratio=0)


def test_plan_command_marks_cost_as_lower_bound_when_surcharge_is_unknown():
    output = run_cli("plan", "fresh_mrcr", "-Tbins=8k", "-Tper_cell=3", "--input-price=1").stdout
    assert "≥" in get_total_row(output)
    assert "lower bound" in output


@pytest.mark.parametrize("surcharge", ["none", "100k:5"])
def test_plan_command_prints_exact_cost_when_surcharge_is_known(surcharge):
    flags = ["-Tbins=8k,256k", "-Tper_cell=3", "--input-price=1", f"--long-price={surcharge}"]
    result = run_cli("plan", "fresh_mrcr", *flags)
    assert result.exit_code == 0
    assert "≥" not in result.stdout
    assert "lower bound" not in result.stdout


@pytest.mark.parametrize(
    "flags", ["", "--budget=2000", "-Tmode=likelihood", "-Tusable_at=0.8", "-Tdelivery=file"]
)
def test_plan_command_output_fits_in_80_columns(flags):
    selection = ["-Tbins=8k,512k,1m", "-Tquestions=16", "-Tper_cell=160", "--window=700k"]
    result = run_cli("plan", "fresh_mrcr", *selection, "--input-price=50", *flags.split())
    lines = [line for line in result.stdout.splitlines() if not line.startswith("inspect eval")]
    assert 60 < max(map(len, lines)) <= 80


def test_plan_input_tokens_match_tokenized_prompts():
    encode = tiktoken.get_encoding("o200k_base").encode_ordinary
    task = fresh_mrcr(bins="8k,32k", per_cell=4)
    texts = [message.text for spec in read_task_samples(task).specs for message in spec.load()]
    expected = sum(len(encode(text)) for text in texts)
    assert plan(task).total.input_tokens == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("needles", "whole_prompt_count"), [(2, 2), (8, 1)])
def test_plan_has_no_output_or_cache_saving_in_likelihood_mode(needles, whole_prompt_count):
    selection = {"needles": needles, "bins": "128k", "per_cell": 4, "questions": 4}
    chat = plan(fresh_mrcr(**selection)).total
    likelihood = plan(fresh_mrcr(**selection, mode="likelihood"), reasoning_tokens=500).total
    # Each of the 4 samples also sends 2 short prompts: one with only needles, one with no turns.
    assert len(likelihood.requests) == 4 * (whole_prompt_count + 2)
    assert likelihood.output_tokens == 0
    assert (
        whole_prompt_count < likelihood.input_tokens / chat.input_tokens < whole_prompt_count + 0.15
    )
    assert likelihood.cost(Prices(1), cached=True) == likelihood.cost(Prices(1), cached=False)


def test_plan_suggests_claude_token_ratio_measured_in_real_runs():
    with (CASES_DIRECTORY / "real_runs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["run"].startswith("claude")]
    # `reported` is the provider's token count, and `prompt_tokens` is the `o200k_base` count.
    token_ratio = median(int(row["reported"]) / int(row["prompt_tokens"]) for row in rows)
    notes = " ".join(plan(fresh_mrcr(per_cell=1)).notes)
    assert f"{token_ratio:.2f} before" in notes
    # Claude 4.7 and later count about 30% more tokens than the models in those runs.
    assert f"--token-ratio {1.3 * token_ratio:.1f} from 4.7" in notes
