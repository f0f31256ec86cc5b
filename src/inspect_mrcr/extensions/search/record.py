"""The record that a search for the usable context writes to a log, and its text summary.

The usable context is the longest bin up to which every bin's mean score reaches a threshold.
"""

from typing import Literal

from pydantic import BaseModel, computed_field

from inspect_mrcr.bins import BINS_BY_LABEL
from inspect_mrcr.console import format_count
from inspect_mrcr.stats.estimators import UsableContext

# The task metadata key that holds the threshold. The key shows that a log is from a search, even
# if the run was killed before it wrote a `SearchRecord`.
SEARCH_KEY = "mrcr_usable_at"

BinVerdict = Literal["reaches", "falls_short", "undecided", "not_tried"]


class BinRecord(BaseModel):
    """The result of a search in one bin.

    Attributes:
        bin: The bin's label.
        verdict: `reaches` if the bin's mean score is at least the threshold, and `falls_short` if
            it is lower. `undecided` if too many samples failed for a decision, and `not_tried` if
            the search stopped at a shorter bin.
        samples: The number of selected samples.
        sent: The number of samples that the search ran. It skipped the rest.
        scored: The number of samples that were scored in the first epoch.
        mean: The mean of those scores. A sample that exceeded the context window counts as 0.
        tokens: The prompt tokens of all selected samples, over all epochs.
        tokens_sent: The prompt tokens of the samples that the search ran, over all epochs.
    """

    bin: str
    verdict: BinVerdict
    samples: int
    sent: int
    scored: int
    mean: float | None
    tokens: int
    tokens_sent: int


class NeedlesRecord(BaseModel):
    """The result of the search for one needle count. `bins` is in order of increasing length."""

    needles: int
    bins: list[BinRecord]

    @property
    def usable(self) -> UsableContext:
        """The usable context that the verdicts imply, and whether it is exact or a lower bound."""
        reaches_by_verdict = {"reaches": True, "falls_short": False}
        return UsableContext.from_bin_results(
            {
                BINS_BY_LABEL[record.bin]: reaches_by_verdict.get(record.verdict)
                for record in self.bins
            }
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def usable_context(self) -> int:
        """The usable context in tokens."""
        return self.usable.tokens

    @property
    def stopping_bin(self) -> BinRecord | None:
        """The first bin whose verdict is not `reaches`, if there is one."""
        return next((record for record in self.bins if record.verdict != "reaches"), None)

    @property
    def finished(self) -> bool:
        """Whether every bin that the result depends on is decided."""
        return self.stopping_bin is None or self.stopping_bin.verdict == "falls_short"

    def format_result(self) -> str:
        """Return a sentence that states the usable context and why the search stopped there."""
        result = f"With {format_count(self.needles, 'needle')}, the usable context is {self.usable}"
        if self.stopping_bin is None:
            return f"{result}: no longer bin was run."
        if self.finished:
            return f"{result}: {self.stopping_bin.bin} falls short."
        return (
            f"{result}. The search is unfinished, because {self.stopping_bin.bin} has too few "
            "scores to decide: continue the search with `inspect eval-retry`."
        )


class SearchRecord(BaseModel):
    """The content of a log's `results.early_stopping.metadata`.

    Attributes:
        threshold: The mean score that a usable bin reaches.
        error_rate: For each needle count, an upper bound on the probability that a run of every
            sample would give a different usable context.
        searches: One record for each needle count.
    """

    threshold: float
    error_rate: float
    searches: list[NeedlesRecord]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def tokens(self) -> int:
        """The prompt tokens that a run of every selected sample would send."""
        return sum(record.tokens for search in self.searches for record in search.bins)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def tokens_sent(self) -> int:
        """The prompt tokens that the search sent."""
        return sum(record.tokens_sent for search in self.searches for record in search.bins)

    def format_summary(self) -> list[str]:
        """Return sentences that state the results, their error rate and the tokens saved."""
        bins = [*search.bins for search in self.searches]
        sent_count = sum(record.sent for record in bins)
        sample_count = sum(record.samples for record in bins)
        return [
            *(search.format_result() for search in self.searches),
            f"A usable bin has a mean of at least {self.threshold:g}. For each needle count, the "
            f"chance that a full run would find otherwise is at most {self.error_rate:.0%}.",
            f"The search ran {sent_count:,} of {format_count(sample_count, 'sample')}, and sent "
            f"{self.tokens_sent:,} of {format_count(self.tokens, 'token')}.",
        ]
