import random

import pytest

from inspect_mrcr import fresh_mrcr
from inspect_mrcr.data.selection import Selection
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.options import TaskOptions, parse_bins, parse_needles, parse_tokens, parse_window

K = 1024
DATASET_BINS = (8 * K, 16 * K, 32 * K)


@pytest.mark.parametrize(
    ("value", "expected_bounds_in_k"),
    [
        ("128k", [128]),
        (131072, [128]),
        # Inspect splits `-T bins=131,072` at the comma.
        (["131", "072"], [128]),
        ("128K-256K", [256]),
        ("4k-128k", [8, 16, 32, 64, 128]),
        ("4096 – 16384", [8, 16]),
        ("1k-8k", [2, 4, 8]),
        ("0-16k", [2, 4, 8, 16]),
        (["32k", " 8k", "8k"], [8, 32]),
        ("1M, 4m-8m,", [1024, 8192]),
    ],
)
def test_parse_bins_returns_upper_bounds_for_each_notation(value, expected_bounds_in_k):
    assert parse_bins(value) == tuple(upper_bound * K for upper_bound in expected_bounds_in_k)


def test_parse_bins_returns_valid_bins_or_raises_parameter_error_for_random_text():
    rng, accepted_count = random.Random(0), 0
    fragments = [
        "4k",
        "8K",
        "128k",
        "1m",
        "8192",
        "-",
        ",",
        " ",
        "0",
        "[",
        "]",
        "k",
        "٣",
        "²",
        "\n",
    ]
    for _ in range(5000):
        try:
            bins = parse_bins("".join(rng.choices(fragments, k=rng.randint(0, 4))))
        except ParameterError as error:
            assert str(error).startswith("bins=")
        else:
            accepted_count += 1
            assert bins
            # The bins are the powers of two from 2k to 8m.
            assert set(bins) <= {2**power for power in range(11, 24)}
    assert accepted_count > 100


@pytest.mark.parametrize("value", ["2,4", ["2", "4"], [4, 2, 2], "[2, 4]", (2, 4)])
def test_parse_needles_returns_sorted_counts_for_each_notation(value):
    assert parse_needles(value) == (2, 4)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(["200", "000"], 200_000), ("1.05M", 1_050_000), ("1.0m", K * K), ("2k", 2048)],
)
def test_parse_window_returns_tokens_for_each_notation(value, expected):
    # A suffix is binary after a whole number, and decimal after a fraction such as 1.05.
    assert parse_window("context_window", value) == expected


def test_parse_window_suggests_k_suffix_when_value_is_below_every_bin():
    with pytest.raises(ParameterError, match="context_window=128k"):
        parse_window("context_window", 128)


def test_parse_tokens_accepts_value_below_every_bin():
    assert parse_tokens("window", 128) == 128


@pytest.mark.parametrize("value", [None, "None", "all", "ALL"])
def test_selection_is_unrestricted_when_values_are_none_or_all(value):
    # The arguments of `Selection.parse` are `needles`, `bins`, `per_cell` and `seed`.
    assert Selection.parse(value, value, value, 0) == Selection()


def test_selection_reads_k_as_1000_in_per_cell():
    assert Selection.parse(2, "8k", "1k", 0).per_cell == 1000


def test_selection_starts_at_first_bin_of_dataset_when_range_starts_at_0():
    cells = Selection.parse(2, "0-16k", None, 0).get_cells("data", [2], DATASET_BINS)
    assert cells == [(2, 8 * K), (2, 16 * K)]


def test_selection_raises_when_dataset_lacks_listed_bin():
    with pytest.raises(ParameterError, match=r"\b2k\b"):
        Selection.parse(2, "2k,8k", None, 0).get_cells("data", [2], DATASET_BINS)


def test_task_options_ignore_case_and_hyphen_in_choice():
    assert TaskOptions.parse(control="Needles-Only").control == "needles_only"


def test_task_options_use_defaults_when_optional_values_are_none():
    assert TaskOptions.parse(context_window="None", usable_at="None") == TaskOptions()


@pytest.mark.parametrize(
    ("arguments", "expected_pattern"),
    [
        ({"bins": "100k"}, "bins=100k.* 64k and 128k.* bins=4k-128k"),
        ({"bins": ["128", "000"]}, "bins=128000.* 64k and 128k"),
        ({"bins": "1k"}, "bins=1k.* 2k"),
        ({"bins": 0}, "bins=0.* 2k"),
        ({"bins": "16m"}, "bins=16m.* 8m"),
        ({"bins": "64k-8k"}, "bins=64k-8k"),
        ({"bins": []}, "bins= "),
        ({"needles": 33}, "needles=33.* 1 to 32"),
        ({"needles": True}, "needles=True.* 1 to 32"),
        ({"per_cell": 0}, "per_cell=0"),
        ({"per_cell": 10**9}, "per_cell=1000000000.* 1 to 10,000"),
        ({"per_cell": None}, "per_cell.* None"),
        ({"seed": 1.5}, r"seed=1\.5"),
        ({"context_window": "big"}, "context_window=big"),
        ({"context_window": 128}, "context_window=128k"),
        ({"questions": 0}, "questions=0"),
        ({"questions": "all"}, "questions=all"),
        ({"tools": "web"}, "tools=web.* none or code"),
        ({"dialect": "helm"}, "dialect=helm.* openai or google"),
    ],
)
def test_task_error_reports_received_and_accepted_values(arguments, expected_pattern):
    with pytest.raises(ParameterError, match=expected_pattern):
        fresh_mrcr(**arguments)
