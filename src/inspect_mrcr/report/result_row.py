"""The row type of a report's results, whose fields are the CSV columns."""

from collections import namedtuple
from typing import TYPE_CHECKING, NamedTuple

from inspect_mrcr.bins import BINS_BY_LABEL, Cell
from inspect_mrcr.options import Variant


class _ReleasedColumns(NamedTuple):
    """The CSV columns of release 0.3.0, whose names and order must not change.

    A sample "fit" if its prompt fit in the model's context window.

    Attributes:
        model: The run's full name, or the model of a published score.
        dataset: The name of the task whose data was used.
        tools: A description of the model's tool access, such as `none` or `code`.
        needles: The needle count.
        statistic: The statistic's name, such as `pointwise`, `auc` or `usable_context`.
        bin: The label of the length bin. For a statistic over several bins, it is the longest one.
        value: The estimate. A score is a fraction, and `usable_context` is a token count. It is
            None if no sample fit, or if `withheld` is set.
        ci_low: The lower bound of the 95% confidence interval of `value`.
        ci_high: The upper bound of that interval.
        n: The number of samples.
        n_fit: The number of those samples that fit.
        within: Whether the interval is valid only within the conversations that were run, because
            there were too few conversations to estimate the variance between them.
        chance: The expected score of a reply that copies a random needle.
        unscored: The number of the run's selected samples that have no score. It is above 0 if the
            run is unfinished.
        official: Whether the run used the publisher's verified data and protocol.
        revision: The revision of the data.
        table: The 1-based number of the report's table that has this row. Only rows with the same
            number are comparable.
        mode: The task parameter of that name.
        control: The task parameter of that name.
        fit_unchecked: The number of the run's samples that were graded although the server may have
            truncated their prompts.
        share_sent: The mean fraction of a conversation that the run sent to the model.
        usable_at: The score threshold of a run that used the task parameter `usable_at`.
        lower_bound: For `usable_context`, whether the true usable context may be longer than
            `value`.
        withheld: The reason why `value` is None although samples fit, or an empty string.
        source: The URL or file name of a published score. It is empty for a run's row.
        published_by: The publisher of a published score.
        published: The publication date of a published score.
        delivery: The task parameter of that name.
        hops: The task parameter of that name.
        input_tokens: The mean input tokens per sample that fit, summed over its model calls.
        cost_per_sample: The mean cost in dollars per sample that fit.
        answer_seen: The fraction of the samples that fit whose last prompt contained the target
            passage. It can be below 1 if a solver drops or summarises messages.
    """

    model: str
    dataset: str
    tools: str | None
    needles: int
    statistic: str
    bin: str
    value: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    n: int | None = None
    n_fit: int | None = None
    within: bool | None = None
    chance: float | None = None
    unscored: int | None = None
    official: bool | None = None
    revision: str | None = None
    table: int | None = None
    mode: str = "chat"
    control: str = "none"
    fit_unchecked: int | None = None
    share_sent: float | None = None
    usable_at: float | None = None
    lower_bound: bool | None = None
    withheld: str = ""
    source: str = ""
    published_by: str = ""
    published: str = ""
    delivery: str = "prompt"
    hops: int = 1
    input_tokens: float | None = None
    cost_per_sample: float | None = None
    answer_seen: float | None = None


# Each `Variant` field that is added after release 0.3.0 automatically becomes an extra column. This
# maps those fields' names to their defaults. `questions` is excluded because it already existed in
# 0.3.0, whose CSV has no column for it.
_ADDED_COLUMNS = Variant().model_dump(exclude={*_ReleasedColumns._fields, "questions"})

# A type checker cannot analyse fields that are computed at run time, so it sees only the released
# columns.
if TYPE_CHECKING:
    _Columns = _ReleasedColumns
else:
    _Columns = namedtuple(
        "_Columns",
        [*_ReleasedColumns._fields, *_ADDED_COLUMNS],
        defaults=(_ReleasedColumns._field_defaults | _ADDED_COLUMNS).values(),
    )


class ResultRow(_Columns):
    """A row of the CSV: one statistic of one run, or one score that someone else published.

    It is a named tuple, whose fields `docs/results.md` and `_ReleasedColumns` describe. A published
    score has a non-empty `source`, and None in the fields that its source does not give.
    """

    @property
    def coverage(self) -> float:
        """The fraction of the samples that fit in the context window, or 1 if `n` is unknown."""
        return (self.n_fit or 0) / self.n if self.n else 1.0

    @property
    def cell(self) -> Cell:
        """The row's needle count and length bin.

        Raises:
            KeyError: If `bin` is empty, as in a `usable_context` row whose value is 0.
        """
        return Cell(self.needles, BINS_BY_LABEL[self.bin])

    @property
    def measure(self) -> tuple[int, str, str]:
        """The key `(needles, statistic, bin)`, which matches a run's row with published scores."""
        return self.needles, self.statistic, self.bin
