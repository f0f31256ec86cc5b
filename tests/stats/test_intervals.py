"""The coverage of the confidence intervals, by seeded simulation."""

import csv
import random
from collections import defaultdict
from itertools import pairwise
from statistics import fmean

import pytest

from inspect_mrcr.bins import Cell
from inspect_mrcr.stats.estimators import SCORE
from inspect_mrcr.stats.intervals import Observation, compute_sample_size
from tests.support.paths import CASES_DIRECTORY

TRIAL_COUNT = 500


@pytest.fixture(scope="module")
def real_runs():
    """Return each public run's scores, keyed by the prompt token count that identifies the row."""
    runs = defaultdict(dict)
    with (CASES_DIRECTORY / "real_runs.csv").open() as file:
        for row in csv.DictReader(file):
            runs[row["run"]][row["prompt_tokens"]] = float(row["score"])
    return list(runs.values())


def estimate_score(scores, questions=1, bin_count=1):
    """Estimate the mean of `scores`, in conversations of `questions` spread over the bins."""
    observations = []
    for index, score in enumerate(scores):
        conversation = index // questions
        cell = Cell(8, 8192 << conversation % bin_count)
        values = {"match_ratio": score, "fit": 1}
        observations.append(Observation(cell, conversation, conversation, values))
    return SCORE.estimate(observations)


def compute_score_interval(scores, questions=1, bin_count=1):
    return SCORE.compute_interval(estimate_score(scores, questions, bin_count))


def compute_change_interval(differences, questions=1, bin_count=1):
    return SCORE.compute_change_interval(estimate_score(differences, questions, bin_count))


def measure_coverage(intervals, true_value):
    """Return the fraction of `intervals` that contain `true_value`."""
    return fmean(low <= true_value <= high for low, high in intervals)


def measure_resampled_coverage(rng, compute_interval, population, sample_count):
    """Return the coverage of the mean of `population` by the intervals of 200 random samples."""
    intervals = (compute_interval(rng.choices(population, k=sample_count)) for _ in range(200))
    return measure_coverage(intervals, fmean(population))


def draw_bimodal_score(rng, success_rate):
    """Return a score near 0.99 with probability `success_rate`, and otherwise one near 0.05."""
    return 1 - 0.02 * rng.random() if rng.random() < success_rate else 0.02 + 0.06 * rng.random()


def draw_clustered_scores(rng, success_rate, conversations, questions, concentration=2):
    """Return scores whose success rate has a beta distribution over the conversations."""
    alpha, beta = concentration * success_rate, concentration * (1 - success_rate)
    rates = [rng.betavariate(alpha, beta) for _ in range(conversations)]
    return [draw_bimodal_score(rng, rate) for rate in rates for _ in range(questions)]


def test_interval_is_near_exact_binomial_bound_when_ten_samples_are_perfect():
    low, high = compute_score_interval([1] * 10)
    # The exact (Clopper-Pearson) lower bound is 0.025 ** (1 / 10).
    assert low == pytest.approx(0.69, abs=0.03)
    assert high == 1


@pytest.mark.parametrize("sample_count", [10, 30, 100])
def test_interval_covers_mean_of_real_runs(real_runs, sample_count):
    rng = random.Random(0)
    coverages = [
        measure_resampled_coverage(rng, compute_score_interval, list(run.values()), sample_count)
        for run in real_runs
    ]
    assert min(coverages) >= 0.9
    assert 0.94 <= fmean(coverages) <= 0.99


@pytest.mark.parametrize("success_rate", [0.3, 0.8])
@pytest.mark.parametrize(
    ("conversations", "questions", "bin_count"), [(13, 8, 1), (20, 5, 1), (21, 6, 3)]
)
def test_interval_covers_true_mean_when_questions_share_conversations(
    success_rate, conversations, questions, bin_count
):
    rng = random.Random(0)
    runs = (
        draw_clustered_scores(rng, success_rate, conversations, questions)
        for _ in range(TRIAL_COUNT)
    )
    intervals = (compute_score_interval(scores, questions, bin_count) for scores in runs)
    true_mean = 0.99 * success_rate + 0.05 * (1 - success_rate)
    assert 0.92 <= measure_coverage(intervals, true_mean) <= 0.985


def test_interval_covers_true_mean_when_conversations_are_few():
    # Without the adjustment for few clusters, the coverage is about 83%.
    rng = random.Random(0)
    runs = (draw_clustered_scores(rng, 0.5, 3, 40, concentration=1) for _ in range(TRIAL_COUNT))
    intervals = (compute_score_interval(scores, questions=40) for scores in runs)
    # The true mean is halfway between the two modes, 0.99 and 0.05.
    assert measure_coverage(intervals, 0.52) >= 0.93


def test_change_interval_covers_true_change_when_conversations_are_few():
    rng, intervals = random.Random(0), []
    for _ in range(TRIAL_COUNT):
        run_a, run_b = (draw_clustered_scores(rng, rate, 4, 25) for rate in (0.8, 0.6))
        differences = [b - a for a, b in zip(run_a, run_b, strict=True)]
        intervals.append(compute_change_interval(differences, questions=25))
    # The success rate drops by 0.2, and a success scores 0.99 - 0.05 more than a failure.
    assert measure_coverage(intervals, -0.2 * 0.94) >= 0.92


@pytest.mark.parametrize(("questions", "bin_count"), [(1, 1), (1, 5), (5, 1)])
def test_change_interval_excludes_zero_when_100_samples_each_lose_two_percentage_points(
    questions, bin_count
):
    low, high = compute_change_interval([-0.02] * 100, questions, bin_count)
    assert low < -0.02 < high < -0.001


def test_change_interval_has_nonzero_width_when_runs_are_identical():
    low, high = compute_change_interval([0] * 100)
    assert low == -high
    assert 0.01 < high < 0.03


@pytest.mark.parametrize("sample_count", [10, 30, 100])
def test_change_interval_covers_difference_between_real_runs(real_runs, sample_count):
    rng, coverages = random.Random(0), []
    for a, b in pairwise(real_runs):
        differences = [b[row] - a[row] for row in a if row in b]
        coverages.append(
            measure_resampled_coverage(rng, compute_change_interval, differences, sample_count)
        )
    assert min(coverages) >= 0.9
    assert 0.94 <= fmean(coverages) <= 0.99


@pytest.mark.parametrize(("replaced_fraction", "scale"), [(0.02, 1), (0.05, 0.98), (0.15, 1)])
def test_change_interval_covers_small_change_to_real_run(real_runs, replaced_fraction, scale):
    """Replace some scores with another run's, and multiply every score by `scale`."""
    rng, coverages = random.Random(0), []
    for a, b in pairwise(real_runs):
        changed_scores = {
            row: (b if rng.random() < replaced_fraction else a)[row] for row in a if row in b
        }
        differences = [scale * score - a[row] for row, score in changed_scores.items()]
        coverages.append(measure_resampled_coverage(rng, compute_change_interval, differences, 100))
    assert min(coverages) >= 0.85
    assert fmean(coverages) >= 0.94


def test_sample_size_gives_80_percent_power_for_drop_of_ten_percentage_points():
    rng = random.Random(0)

    def draw_differences(count):
        return rng.choices([-1, 0, 1], [0.15, 0.8, 0.05], k=count)

    variance = 2000 * estimate_score(draw_differences(2000)).variance
    sample_count = compute_sample_size(variance, 0.1)
    intervals = (
        compute_change_interval(draw_differences(sample_count)) for _ in range(TRIAL_COUNT)
    )
    assert 0.73 <= fmean(high < 0 for _, high in intervals) <= 0.87
