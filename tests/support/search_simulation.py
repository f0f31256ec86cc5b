"""Simulation of `usable_at` on known scores, without a model.

`usable_at` searches for the usable context: the longest bin up to which every bin's mean score
reaches a threshold. A full run finds the same bin by sending every sample.

A run is a dictionary from each bin's upper bound to its samples' `(score, tokens)` pairs.
"""

import csv
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from inspect_mrcr.bins import find_bin
from inspect_mrcr.extensions.search.algorithm import Search
from tests.support.paths import CASES_DIRECTORY

REAL_RUNS = CASES_DIRECTORY / "real_runs.csv"

# OpenAI assigns bins by the length of the prompt plus the answer, but `REAL_RUNS` has only the
# prompt's length. This is the median length of an answer.
_ANSWER_TOKENS = 412


class SimulatedSearch(NamedTuple):
    """The result of one simulated search.

    Attributes:
        matches_full_run: Whether the search found the same usable context as a full run.
        full_run_tokens: The number of tokens that a full run sends.
        tokens_sent: The number of tokens that the search sent.
    """

    matches_full_run: bool
    full_run_tokens: int
    tokens_sent: int

    @property
    def saving(self):
        """The full run's tokens divided by the search's."""
        return self.full_run_tokens / self.tokens_sent


def load_real_runs():
    """Return the public runs in `REAL_RUNS`. A sample whose prompt was truncated scores 0."""
    runs = defaultdict(lambda: defaultdict(list))
    with REAL_RUNS.open() as file:
        for row in csv.DictReader(file):
            tokens = int(row["prompt_tokens"])
            score = float(row["score"]) if row["cut"] == "0" else 0.0
            runs[row["run"]][find_bin(tokens + _ANSWER_TOKENS)].append((score, tokens))
    return list(runs.values())


def make_binary_run(*correct_counts, per_cell=100):
    """Return a run with one bin, from 8k up, for each item of `correct_counts`.

    That many of the bin's `per_cell` samples score 1, and the others score 0.
    """
    return {
        8192 << bin_index: [(float(index < count), 6000 << bin_index) for index in range(per_cell)]
        for bin_index, count in enumerate(correct_counts)
    }


def compute_usable_context(run, threshold):
    """Return the usable context of `run` from all its samples."""
    usable_context = 0
    for upper_bound in sorted(run):
        # Rounding prevents floating-point error from putting an equal mean below `threshold`.
        if round(fmean(score for score, _ in run[upper_bound]), 12) < threshold:
            break
        usable_context = upper_bound
    return usable_context


def simulate_search(run, threshold, rng):
    """Search `run`, with each bin's samples in a new random order."""
    scores, tokens, ids_by_bin = {}, {}, defaultdict(list)
    for upper_bound, samples in run.items():
        for index in rng.sample(range(len(samples)), len(samples)):
            sample_id = f"{upper_bound}/{index}"
            scores[sample_id], tokens[sample_id] = samples[index]
            ids_by_bin[upper_bound].append(sample_id)
    search = Search({upper_bound: ids_by_bin[upper_bound] for upper_bound in run}, threshold)
    while awaited_ids := search.awaited_ids:
        for sample_id in awaited_ids:
            search.record_score(sample_id, scores[sample_id])
    record = search.create_record(8, tokens)  # The public runs have 8 needles.
    return SimulatedSearch(
        matches_full_run=record.usable_context == compute_usable_context(run, threshold),
        full_run_tokens=sum(tokens.values()),
        tokens_sent=sum(entry.tokens_sent for entry in record.bins),
    )
