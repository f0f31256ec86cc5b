import random
from statistics import fmean, median

import pytest

from inspect_mrcr.extensions.search.algorithm import ERROR_RATE, Search
from tests.support.search_simulation import load_real_runs, make_binary_run, simulate_search

BINS = (8192, 16384, 32768)
TOKENS_PER_SAMPLE = 10


def make_clustered_run(*correct_counts):
    """Return bins of five conversations, each with 16 answers that are all right or all wrong."""
    return {
        8192 << bin_index: [(0.98 if index // 16 < count else 0.07, 1) for index in range(80)]
        for bin_index, count in enumerate(correct_counts)
    }


def make_sample_ids(*bins, per_cell=100):
    return [f"{upper_bound}/{index}" for upper_bound in bins for index in range(per_cell)]


def create_search(per_cell=100):
    return Search({bound: make_sample_ids(bound, per_cell=per_cell) for bound in BINS}, 0.8)


def get_record(search):
    return search.create_record(8, dict.fromkeys(make_sample_ids(*BINS), TOKENS_PER_SAMPLE))


def run_search(search, get_score):
    """Run `search` to its end and return its record. A sample fails if `get_score` returns None."""
    while awaited_ids := search.awaited_ids:
        for sample_id in sorted(awaited_ids):
            if (score := get_score(sample_id)) is None:
                search.stop_awaiting_sample(sample_id)
            else:
                search.record_score(sample_id, score)
    return get_record(search)


def test_search_sends_at_most_a_fortieth_of_tokens_on_median_real_run():
    rng, runs = random.Random(0), load_real_runs()
    trials = [[simulate_search(run, 0.8, rng) for run in runs] for _ in range(15)]
    median_savings = [median(result.saving for result in results) for results in trials]
    assert median(median_savings) >= 40
    assert fmean(result.matches_full_run for results in trials for result in results) >= 0.97


@pytest.mark.parametrize(
    "run",
    [
        make_binary_run(39, per_cell=50),
        make_binary_run(40, 40, 39, per_cell=50),
        make_clustered_run(5, 4),
    ],
    ids=["just below the threshold", "on the threshold", "clustered"],
)
def test_search_stays_within_error_rate_when_mean_is_near_threshold(run):
    rng = random.Random(1)
    error_rate = fmean(not simulate_search(run, 0.8, rng).matches_full_run for _ in range(300))
    # docs/cost.md promises 5%.
    assert error_rate <= ERROR_RATE <= 0.05


def test_search_releases_only_first_round_at_start():
    search = create_search()
    assert search.get_directive("8192/0") == "send"
    assert search.get_directive("8192/99") == "wait"
    assert search.get_directive("16384/0") == "wait"


def test_search_skips_longer_bins_when_a_bin_is_below_threshold():
    search = create_search()
    record = run_search(search, lambda sample_id: float(sample_id.startswith("8192")))
    assert [entry.verdict for entry in record.bins] == ["reaches", "falls_short", "not_tried"]
    assert record.usable_context == 8192
    assert record.finished
    assert record.format_result() == "With 8 needles, the usable context is 8k: 16k falls short."
    assert search.get_directive("8192/99") == "skip"
    assert search.get_directive("32768/0") == "skip"
    for entry in record.bins:
        assert entry.sent <= 20
        assert entry.tokens_sent == TOKENS_PER_SAMPLE * entry.sent


def test_search_does_not_decide_until_round_is_complete():
    search = create_search()
    *early_ids, last_id = search.awaited_ids
    for sample_id in early_ids:
        search.record_score(sample_id, 0)
    assert search.get_directive("16384/0") == "wait"
    search.record_score(last_id, 0)
    assert search.get_directive("16384/0") == "skip"


def test_search_replaces_failed_sample_without_counting_zero():
    record = run_search(create_search(), lambda sample_id: None if sample_id[-1] in "012" else 1.0)
    assert record.usable_context == 32768
    for entry in record.bins:
        assert entry.mean == 1
        assert entry.scored < entry.sent < 40


def test_search_is_unfinished_when_failures_leave_bin_undecided():
    record = run_search(create_search(), lambda sample_id: 1.0 if "8192/" in sample_id else None)
    assert [entry.verdict for entry in record.bins] == ["reaches", "undecided", "not_tried"]
    assert not record.finished
    assert "at least 8k" in record.format_result()
    assert "inspect eval-retry" in record.format_result()


@pytest.mark.parametrize(("late_score", "usable_context"), [(1, 32768), (0, 0)])
def test_search_decides_bin_when_postponed_samples_are_scored(late_score, usable_context):
    search, postponed_ids = create_search(per_cell=8), make_sample_ids(8192, per_cell=8)
    for sample_id in postponed_ids:
        search.stop_awaiting_sample(sample_id, is_postponed=True)
    run_search(search, lambda _: 1.0)
    for sample_id in postponed_ids:
        search.record_score(sample_id, late_score)
    record = get_record(search)
    assert record.usable_context == usable_context
    assert record.finished


def test_search_stops_when_second_bin_is_postponed():
    search = create_search(per_cell=8)
    for sample_id in make_sample_ids(8192, 16384, per_cell=8):
        search.stop_awaiting_sample(sample_id, is_postponed=True)
    assert search.get_directive("32768/0") == "skip"


def test_search_gives_same_record_when_resumed_with_known_scores():
    rng = random.Random(3)
    scores = {sample_id: float(rng.random() < 0.85) for sample_id in make_sample_ids(*BINS)}
    original, resumed = create_search(), create_search()
    expected = run_search(original, scores.get)
    sent_ids = [sample_id for sample_id in scores if original.get_directive(sample_id) == "send"]
    for sample_id in rng.sample(sent_ids, len(sent_ids) // 2):
        resumed.record_score(sample_id, scores[sample_id])
    assert run_search(resumed, scores.get) == expected
