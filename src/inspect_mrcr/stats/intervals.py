"""Means over samples that may share conversations, and their confidence intervals.

A cell is one needle count in one length bin. Samples that share a conversation are correlated, so
they form one cluster. A needle group is the samples that ask about the same repeated request in
one conversation.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, Self

lazy from scipy.special import ndtri, stdtrit

from inspect_mrcr.bins import Cell
from inspect_mrcr.metadata import SampleMetadata

# The probability that a confidence interval does not contain the true value.
ERROR_RATE = 0.05

# The variance between fewer conversations than this is too uncertain for a standard error.
_MIN_CONVERSATIONS = 3

# The weight of each of two pseudo-observations, which represent extreme values that a small sample
# may lack. Agresti and Min use 1/2. This weight is lower so that, if each of 100 scores drops by
# 0.02, the interval of the change clearly excludes 0. With 1/2 it barely does.
_PSEUDO_WEIGHT = 3 / 8

# The values of one sample's score, by name, such as `match_ratio`. The value `fit` is 1 if the
# prompt fit in the model's context window, and otherwise 0.
Values = Mapping[str, float]
Interval = tuple[float, float] | tuple[None, None]


class Observation(NamedTuple):
    """One sample's ids, as in `SampleSpec`, and its score's values averaged over its epochs."""

    cell: Cell
    conversation: str
    group: str
    values: Values

    @classmethod
    def from_metadata(cls, metadata: SampleMetadata, values: Values) -> Self:
        """Combine a sample's metadata with its score's values."""
        return cls(metadata.cell, metadata.conversation, metadata.group, values)


@dataclass(frozen=True)
class Estimate:
    """A mean, with the quantities that its confidence interval is computed from.

    Attributes:
        variance: The cluster-robust variance of the mean.
        clusters: The effective number of independent clusters.
        samples: The effective number of samples, if they were independent.
        within: Whether the standard error is valid only within the conversations in the data. That
            is so if a cell had too few conversations, and was clustered by needle group instead.
    """

    value: float
    variance: float
    clusters: float
    samples: float
    within: bool

    @property
    def stderr(self) -> float | None:
        """The standard error, or None if there is only one cluster."""
        return math.sqrt(self.variance) if self.clusters > 1 else None

    def compute_interval(self) -> tuple[float, float]:
        """Return the 95% interval of a mean of values between 0 and 1.

        This is Agresti and Coull's interval on an effective sample size, with Korn and Graubard's
        adjustment for few clusters. Scores are bimodal, near 0 or near 1, and a small sample often
        lacks one mode. So the variance is first pooled with a pseudo-observation at 0 and one at 1.
        """
        # Coverage in simulation is best when a pseudo-observation's weight is between that of a
        # sample and that of a cluster. So the count is the geometric mean of the two counts, which
        # are equal for independent samples.
        count = math.sqrt(self.samples * self.clusters)
        pooled_mean = (count * self.value + 1) / (count + 2)
        sum_of_squares = self.variance * count**2 + pooled_mean**2 + (1 - pooled_mean) ** 2
        effective_size = count * pooled_mean * (1 - pooled_mean) / (sum_of_squares / (count + 2))
        cluster_t, sample_t = map(_compute_t_quantile, (self.clusters, self.samples))
        z_squared = float(ndtri(1 - ERROR_RATE / 2) * cluster_t / sample_t) ** 2
        centre = (effective_size * self.value + z_squared / 2) / (effective_size + z_squared)
        margin = math.sqrt(z_squared * centre * (1 - centre) / (effective_size + z_squared))
        return max(0.0, centre - margin), min(1.0, centre + margin)

    def compute_padded_interval(
        self, first: float, second: float, error_rate: float = ERROR_RATE
    ) -> tuple[float, float]:
        """Return Student's t interval after adding pseudo-observations at `first` and `second`."""
        padded_count = self.samples + 2 * _PSEUDO_WEIGHT
        centre = (self.value * self.samples + _PSEUDO_WEIGHT * (first + second)) / padded_count
        sum_of_squares = self.variance * self.samples**2 + self.samples * (self.value - centre) ** 2
        sum_of_squares += _PSEUDO_WEIGHT * ((first - centre) ** 2 + (second - centre) ** 2)
        margin = (
            _compute_t_quantile(self.clusters, error_rate)
            * math.sqrt(sum_of_squares)
            / padded_count
        )
        return centre - margin, centre + margin


def group_by_key[Key, Item](keyed_items: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    """Collect the items of `(key, item)` pairs by key, in their original order."""
    groups: dict[Key, list[Item]] = {}
    for key, item in keyed_items:
        groups.setdefault(key, []).append(item)
    return groups


def estimate_mean(
    observations: Sequence[Observation],
    sample_values: Iterable[float],
    weights: Mapping[Cell, float] | None = None,
) -> Estimate:
    """Estimate the mean of `sample_values`, stratified by cell and clustered by conversation.

    Args:
        observations: The samples, which determine the strata and the clusters.
        sample_values: One value for each observation.
        weights: The weight of each cell's mean. The default is the cell's sample count.
    """
    observed_values = list(zip(observations, sample_values, strict=True))
    values_by_cell = group_by_key(
        (observation.cell, (observation, value)) for observation, value in observed_values
    )
    sample_counts = {cell: len(cell_values) for cell, cell_values in values_by_cell.items()}
    if not weights and 1 in sample_counts.values():
        # The variance within a cell of one sample is undefined, so the cells are not stratified.
        return _estimate_clustered_mean(observed_values)
    weights = weights or sample_counts
    total_weight = math.fsum(weights.values())
    strata = [
        (weights[cell] / total_weight, _estimate_clustered_mean(cell_values))
        for cell, cell_values in values_by_cell.items()
    ]
    return Estimate(
        # After rounding, the weights may not sum to exactly 1. Dividing by their sum makes the mean
        # exactly 1 when every value is 1.
        value=math.fsum(weight * stratum.value for weight, stratum in strata)
        / math.fsum(weight for weight, _ in strata),
        variance=math.fsum(weight**2 * stratum.variance for weight, stratum in strata),
        clusters=1 / math.fsum(weight**2 / stratum.clusters for weight, stratum in strata),
        samples=1 / math.fsum(weight**2 / stratum.samples for weight, stratum in strata),
        within=any(stratum.within for _, stratum in strata),
    )


def compute_max_margin(observations: Sequence[Observation]) -> float:
    """Return the worst-case margin of error: each cluster scores 0 or 1 with equal probability."""
    # Only the effective counts of this estimate are used, and they do not depend on the values.
    design = estimate_mean(observations, [0] * len(observations))
    low, high = replace(design, value=0.5, variance=0.25 / design.clusters).compute_interval()
    return (high - low) / 2


def compute_sample_size(variance: float, change: float) -> int:
    """Return the sample count at which the 95% interval of `change` excludes 0 with 80% power.

    `variance` is the variance of the difference between a sample's scores in the two runs.
    """
    z_sum: float = ndtri(1 - ERROR_RATE / 2) + ndtri(0.8)
    return math.ceil(z_sum**2 * variance / change**2)


def _compute_t_quantile(count: float, error_rate: float = ERROR_RATE) -> float:
    """Return the two-sided critical value of Student's t for `count` independent values."""
    return float(stdtrit(max(1, count - 1), 1 - error_rate / 2))


def _estimate_clustered_mean(observed_values: Sequence[tuple[Observation, float]]) -> Estimate:
    """Estimate a mean, clustered by conversation or, if those are too few, by needle group."""
    sample_count = len(observed_values)
    conversations = {observation.conversation for observation, _ in observed_values}
    is_clustered_by_group = len(conversations) < min(_MIN_CONVERSATIONS, sample_count)
    clusters = group_by_key(
        (observation.group if is_clustered_by_group else observation.conversation, value)
        for observation, value in observed_values
    )
    cluster_count = len(clusters)
    mean = fmean(value for _, value in observed_values)
    sum_of_squares = math.fsum(
        (math.fsum(cluster) - mean * len(cluster)) ** 2 for cluster in clusters.values()
    )
    return Estimate(
        value=mean,
        variance=sum_of_squares / sample_count**2 * cluster_count / max(1, cluster_count - 1),
        clusters=sample_count**2 / sum(len(cluster) ** 2 for cluster in clusters.values()),
        samples=sample_count,
        within=is_clustered_by_group,
    )
