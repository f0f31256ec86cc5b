from statistics import stdev
from uuid import uuid4

import pytest

from inspect_mrcr.bins import Cell
from inspect_mrcr.stats.estimators import (
    AUC,
    CUMULATIVE,
    POINTWISE,
    UsableContext,
    find_usable_context,
    group_by_cell,
    iter_estimates,
)
from inspect_mrcr.stats.intervals import Observation


def make_observation(score, upper_bound=8192, fit=1, conversation=None, group=None):
    """Return an 8-needle observation, by default in a conversation of its own."""
    conversation = conversation or str(uuid4())
    values = {"match_ratio": score, "fit": fit}
    return Observation(Cell(8, upper_bound), conversation, group or conversation, values)


def make_cells(percentages):
    """Return one sample for each bin from 8k up.

    Each of `percentages` is a score out of 100, or None if the sample exceeded the context window.
    """
    return group_by_cell(
        make_observation((percentage or 0) / 100, 8192 << index, fit=percentage is not None)
        for index, percentage in enumerate(percentages)
    )


def compute_values_by_bin(statistic, cells):
    return {entry.cell.bin: entry.estimate.value for entry in iter_estimates([statistic], cells)}


@pytest.mark.parametrize(
    ("percentages", "auc_128k", "auc_1m"),
    [
        ([87.6, 68.0, 70.4, 57.5, 55.5, 57.1, 55.6, 42.1], 61.6, 53.2),
        ([98.7, 94.3, 89.0, 88.9, 84.1, 81.1, 72.7, 60.1], 88.5, 73.7),
        ([100, 96.3, 91.5, 85.1, 83.0, 71.9, 57.6, None], 87.4, 50.9),
    ],
)
def test_auc_matches_context_arena_on_its_published_scores(percentages, auc_128k, auc_1m):
    auc = compute_values_by_bin(AUC, make_cells(percentages))
    # The published scores are themselves rounded to a tenth.
    assert 100 * auc[131072] == pytest.approx(auc_128k, abs=0.06)
    assert 100 * auc[1048576] == pytest.approx(auc_1m, abs=0.06)


def test_cumulative_weights_samples_equally_and_counts_zero_when_sample_exceeds_context_window():
    cells = group_by_cell(
        [
            *map(make_observation, [1, 1, 1]),
            make_observation(0.5, 16384),
            make_observation(0, 16384, fit=0),
        ]
    )
    assert compute_values_by_bin(CUMULATIVE, cells)[16384] == pytest.approx(3.5 / 5)


def test_pointwise_excludes_sample_that_exceeds_context_window():
    assert POINTWISE.estimate([make_observation(0.5), make_observation(0, fit=0)]).value == 0.5


def test_cumulative_and_auc_stop_at_first_missing_bin():
    cells = group_by_cell(make_observation(1, upper_bound) for upper_bound in (8192, 16384, 65536))
    entries = iter_estimates([CUMULATIVE, AUC], cells)
    assert [(entry.statistic.name, entry.cell.bin) for entry in entries] == [
        ("cumulative", 8192),
        ("cumulative", 16384),
        ("auc", 16384),
    ]


@pytest.mark.parametrize(
    ("percentages", "tokens"), [([90, 80, 79, 95], 16384), ([79, 90], 0), ([100, None, 100], 8192)]
)
def test_usable_context_ends_before_first_bin_below_threshold(percentages, tokens):
    assert find_usable_context(make_cells(percentages), 8) == UsableContext(tokens, exact=True)


@pytest.mark.parametrize(
    ("percentages", "tokens"),
    [([50, 40, 39, 50], 16384), ([70, 56], 16384), ([0, 0], 0), ([None], 0)],
)
def test_usable_context_scales_threshold_by_first_bin_when_relative(percentages, tokens):
    assert find_usable_context(make_cells(percentages), 8, 0.8, relative=True).tokens == tokens


def test_stderr_is_textbook_value_when_samples_are_independent():
    scores = [0.1, 0.9, 1.0, 0.05, 1.0]
    estimate = POINTWISE.estimate([make_observation(score) for score in scores])
    assert estimate.stderr == pytest.approx(stdev(scores) / 5**0.5)


def test_stderr_does_not_shrink_when_samples_repeat_within_conversation():
    scores = {"a": 0.1, "b": 0.9, "c": 1.0, "d": 0.0}
    observations = [make_observation(score, conversation=name) for name, score in scores.items()]
    assert POINTWISE.estimate(observations * 25).stderr == pytest.approx(stdev(scores.values()) / 2)


def test_estimate_is_clustered_by_needle_group_when_cell_has_one_conversation():
    observations = [
        make_observation(score, conversation="only", group=f"group-{score}")
        for score in (0, 0.5, 1)
    ]
    estimate = POINTWISE.estimate(observations * 8)
    assert estimate.within
    assert estimate.stderr == pytest.approx(0.5 / 3**0.5)
