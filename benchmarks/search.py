"""The token saving and error rate of `usable_at` in simulation, and its overhead in a real run.

`usable_at` searches for the usable context, and sends only the samples that decide it.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

from benchmarks.measuring import Row, run_program
from benchmarks.runs import read_successful_log
from tests.support.search_simulation import (
    compute_usable_context,
    load_real_runs,
    make_binary_run,
    simulate_search,
)

_TRIAL_COUNT = 200

# In each run, one changed score would change the usable context. That is the search's worst case.
_BORDERLINE_RUNS = {
    "one bin at 79%": make_binary_run(79),
    "five bins at 80%": make_binary_run(80, 80, 80, 80, 80),
    "four bins at 80%, then one at 79%": make_binary_run(80, 80, 80, 80, 79),
}


def measure(directory: Path) -> Iterator[Row]:
    """Yield the results on the real runs and on the borderline runs, and then the overhead."""
    rng, runs = random.Random(0), load_real_runs()
    for threshold in (0.8, 0.5, 0.9):
        yield _measure_savings(runs, threshold, rng)
    for name, run in _BORDERLINE_RUNS.items():
        results = [simulate_search(run, threshold=0.8, rng=rng) for _ in range(10 * _TRIAL_COUNT)]
        error_rate = fmean(not result.matches_full_run for result in results)
        yield Row(
            f"Search at 0.8: {name}", f"differs from the full run {error_rate:.1%} of the time"
        )
    yield _measure_overhead(directory / "search")


def _measure_savings(runs: list[dict], threshold: float, rng: random.Random) -> Row:
    """Simulate searches of `runs`, and report the token saving by range of usable context."""
    trials = [[simulate_search(run, threshold, rng) for run in runs] for _ in range(_TRIAL_COUNT)]
    savings_by_range = defaultdict(list)
    for run, *run_results in zip(runs, *trials, strict=True):
        usable_range = _describe_range(compute_usable_context(run, threshold))
        savings_by_range[usable_range].append(median(result.saving for result in run_results))
    median_savings = "; ".join(
        f"{len(savings)} usable {usable_range}: {median(savings):.1f}x"
        for usable_range, savings in sorted(savings_by_range.items())
    )
    results = [*trial for trial in trials]
    full_run_tokens = sum(result.full_run_tokens for result in results)
    total_saving = full_run_tokens / sum(result.tokens_sent for result in results)
    agreement_rate = fmean(result.matches_full_run for result in results)
    return Row(
        f"Search at {threshold}: {len(runs)} real runs, {_TRIAL_COUNT} sample orders",
        f"fewer tokens at the median: {median_savings}; {total_saving:.1f}x in total; agrees with "
        f"the full run {agreement_rate:.1%} of the time",
    )


def _describe_range(usable_context: int) -> str:
    """Return the label of the range that contains `usable_context`."""
    if usable_context <= 8192:
        return "to 8k at most"
    return "to 64k or more" if usable_context >= 65536 else "to 16k or 32k"


def _measure_overhead(log_directory: Path) -> Row:
    """Time a search through `inspect eval`, and a plain run of only the samples that it sent."""
    command = ["eval", "inspect_mrcr/fresh_mrcr", "-Tbins=4k-1m", "--display=none"]
    command += ["--model=mrcr/oracle", "-Mwindow=16k", f"--log-dir={log_directory}"]
    search_seconds = run_program("inspect", *command, "-Tusable_at=0.8").seconds
    log = read_successful_log(log_directory, header_only=False)
    sent_ids = [str(sample.id) for sample in log.samples]
    plain_seconds = run_program("inspect", *command, f"--sample-id={','.join(sent_ids)}").seconds
    return Row(
        f"Search of 800 samples that sends {len(sent_ids)}: time against a plain run of those",
        f"{search_seconds / plain_seconds:.2f}x ({search_seconds:.1f} s against "
        f"{plain_seconds:.1f} s)",
    )
