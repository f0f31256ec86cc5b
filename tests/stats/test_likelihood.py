import math
import random

import pytest

from inspect_mrcr import compare
from inspect_mrcr.bins import Cell
from inspect_mrcr.stats.estimators import Withheld, group_by_cell
from inspect_mrcr.stats.intervals import Observation
from inspect_mrcr.stats.likelihood import BITS_PER_BYTE, CHOICE, NOT_MEASURED, RECOVERY, Measurement
from tests.support.paths import REPOSITORY

SMOLLM2_LOGS = REPOSITORY / "logs" / "smollm2"


@pytest.fixture(scope="module")
def stored_runs():
    """Return the observations by sample id of SmolLM2, and of its copy with short attention."""
    comparison = compare(
        SMOLLM2_LOGS / "likelihood.eval", SMOLLM2_LOGS / "likelihood-window-512.eval"
    )
    return comparison.a.run.samples, comparison.b.run.samples


def make_observation(conversation, tokens=100, whole=0.3, needles_only=0.1):
    """Return a sample with four bytes per token. The losses are in nats per token."""
    measurement = Measurement(
        whole=whole * tokens,
        needles_only=needles_only * tokens,
        question_only=3 * tokens,
        tokens=tokens,
        bytes=4 * tokens,
        choice=0.5,
    )
    return Observation(Cell(2, 4096), str(conversation), str(conversation), measurement.value)


def make_unmeasured_observation(conversation):
    return make_observation(conversation)._replace(values=NOT_MEASURED)


def count_covering_intervals(intervals, true_value):
    """Return how many of `intervals` contain `true_value`."""
    return sum(low <= true_value <= high for low, high in intervals)


def test_estimate_is_ratio_of_sums_over_samples_that_fit():
    observations = [
        make_observation(0, tokens=100, whole=0.1),
        make_observation(1, tokens=300, whole=0.5),
        make_unmeasured_observation(2),
    ]
    bits_per_byte = BITS_PER_BYTE.estimate(observations)
    # The loss is 10 + 150 nats over 1600 bytes, and the mean loss per token is 0.4.
    assert bits_per_byte.value == pytest.approx(0.1 / math.log(2))
    assert bits_per_byte.samples == 2
    # Recovery is (question_only - whole) / (question_only - needles_only).
    assert RECOVERY.estimate(observations).value == pytest.approx((3 - 0.4) / (3 - 0.1))


def test_recovery_is_withheld_when_needles_barely_lower_loss():
    observations = [make_observation(index, needles_only=2.95) for index in range(5)]
    pairs = list(zip(map(make_observation, range(5)), observations, strict=True))
    assert "0.1" in RECOVERY.estimate(observations).reason
    assert isinstance(RECOVERY.compute_difference(pairs), Withheld)
    assert BITS_PER_BYTE.estimate(observations).value > 0


def test_recovery_intervals_cover_true_values_when_losses_are_uniform():
    rng, intervals, change_intervals = random.Random(0), [], []
    for _ in range(200):
        samples = [(index, rng.randint(50, 600), rng.uniform(0.1, 0.5)) for index in range(25)]
        run_a = [make_observation(*sample) for sample in samples]
        run_b = [
            make_observation(index, tokens, loss + rng.uniform(0, 0.2))
            for index, tokens, loss in samples
        ]
        change = RECOVERY.compute_difference(list(zip(run_a, run_b, strict=True)))
        intervals.append(RECOVERY.compute_interval(RECOVERY.estimate(run_a)))
        change_intervals.append((change.ci_low, change.ci_high))
    # The mean loss is 0.3 in run A and 0.4 in run B. A 95% interval covers about 190 of 200 times.
    assert count_covering_intervals(intervals, (3 - 0.3) / (3 - 0.1)) >= 185
    assert count_covering_intervals(change_intervals, -0.1 / 2.9) >= 185


def test_bits_per_byte_interval_is_positive_when_losses_are_skewed():
    losses = [2.0] + [0.01] * 7
    observations = [make_observation(index, whole=loss) for index, loss in enumerate(losses)]
    low, _ = BITS_PER_BYTE.compute_interval(BITS_PER_BYTE.estimate(observations))
    assert low > 0


def test_bits_per_byte_has_no_interval_for_one_sample():
    estimate = BITS_PER_BYTE.estimate([make_observation(0, whole=2.0)])
    assert BITS_PER_BYTE.compute_interval(estimate) == (None, None)


@pytest.mark.parametrize(
    ("statistic", "deviation"), [(RECOVERY, 1 / 2.9), (BITS_PER_BYTE, 0.25 / math.log(2))]
)
def test_interval_approaches_normal_interval_for_400_samples(statistic, deviation):
    observations = [make_observation(index, whole=0.1 + 2 * (index % 2)) for index in range(400)]
    low, high = statistic.compute_interval(statistic.estimate(observations))
    # `deviation` is the statistic's standard deviation when that of the loss is 1 nat per token.
    assert (high - low) / 2 == pytest.approx(1.96 * deviation / math.sqrt(400), rel=0.02)


@pytest.mark.parametrize("upper_bound", [2048, 4096, 8192])
@pytest.mark.parametrize("statistic", [RECOVERY, BITS_PER_BYTE], ids=["recovery", "bits"])
def test_intervals_cover_stored_cell_when_eight_samples_are_drawn_from_it(
    statistic, upper_bound, stored_runs
):
    rng, (run_a, run_b) = random.Random(0), stored_runs
    pairs = [(a, run_b[sample_id]) for sample_id, a in run_a.items() if a.cell.bin == upper_bound]
    intervals_a, intervals_b, change_intervals = [], [], []
    for _ in range(200):
        drawn_pairs = [
            [observation._replace(conversation=str(index)) for observation in pair]
            for index, pair in enumerate(rng.choices(pairs, k=8))
        ]
        drawn_a, drawn_b = zip(*drawn_pairs, strict=True)
        intervals_a.append(statistic.compute_interval(statistic.estimate(drawn_a)))
        intervals_b.append(statistic.compute_interval(statistic.estimate(drawn_b)))
        change = statistic.estimate_change(drawn_pairs)
        change_intervals.append(statistic.compute_change_interval(change))
    expected = statistic.compute_difference(pairs)
    assert count_covering_intervals(intervals_a, expected.a) >= 180
    assert count_covering_intervals(intervals_b, expected.b) >= 180
    assert count_covering_intervals(change_intervals, expected.value) >= 180


def test_choice_is_withheld_and_recovery_is_recomputed_for_older_log(stored_runs):
    original_cells, short_attention_cells = (
        group_by_cell(run.values()).values() for run in stored_runs
    )
    assert all(isinstance(CHOICE.estimate(cell), Withheld) for cell in original_cells)
    assert all(0.955 < RECOVERY.estimate(cell).value < 0.985 for cell in original_cells)
    assert all(0.05 < RECOVERY.estimate(cell).value < 0.535 for cell in short_attention_cells)


def test_difference_uses_only_samples_that_fit_in_both_runs():
    difference = BITS_PER_BYTE.compute_difference(
        [
            (make_observation(0, whole=0.1), make_observation(0, whole=0.2)),
            (make_observation(1, whole=0.2), make_observation(1, whole=0.3)),
            (make_observation(2, whole=2.0), make_unmeasured_observation(2)),
        ]
    )
    assert difference.value == pytest.approx(0.1 / 4 / math.log(2))
    assert difference.n_used == 2
