"""The metrics in a log's header and in Inspect's end-of-run table."""

from collections.abc import Sequence
from statistics import fmean
from typing import cast

from inspect_ai.scorer import Metric, SampleScore, Value, metric

lazy from inspect_mrcr.bins import HEADLINE_BINS, Cell, format_bin
lazy from inspect_mrcr.metadata import SampleMetadata, ScoreMetadata
lazy from inspect_mrcr.stats.estimators import POINTWISE, BinEstimate, group_by_cell, iter_estimates
lazy from inspect_mrcr.stats.intervals import Estimate, Observation, Values
lazy from inspect_mrcr.stats.modes import MODES, Mode


@metric
def mrcr_summary() -> Metric:
    """Compute the metrics over all samples of a run, such as the mean and its standard error.

    `Mode.summary` lists the statistics of each mode. Three metrics are added to them:

        stderr: The standard error of the mode's primary statistic.
        tools_offered: The fraction of samples in which the model had tools.
        fit_unchecked: The number of samples that were graded without confirming that the whole
            prompt fit in the context window. It is omitted if it is 0.
    """

    def compute_summary(scores: list[SampleScore]) -> Value:
        if not scores:
            return {}
        mode, observations = _get_mode(scores[0]), list(map(_to_observation, scores))
        values: dict[str, float | None] = {}
        for name, statistic in mode.summary.items():
            if isinstance(estimate := statistic.estimate(observations), Estimate):
                values[name] = estimate.value
                # The first statistic in `compared` is the mode's primary one: the mean score or,
                # under `mode=likelihood`, bits per byte. Only it gets a standard error.
                if statistic is mode.compared[0]:
                    values["stderr"] = estimate.stderr
        metadata_records = [ScoreMetadata.model_validate(score.score.metadata) for score in scores]
        values["tools_offered"] = fmean(bool(record.tools_offered) for record in metadata_records)
        values["fit_unchecked"] = sum(record.fit_unchecked for record in metadata_records) or None
        return {name: value for name, value in values.items() if value is not None}

    return compute_summary


@metric
def mrcr_cells() -> Metric:
    """Compute the metrics of each cell (needle count and bin), then those that span several bins.

    There are none unless every sample has MRCR metadata with the same provenance (data, grader and
    variant), because a cell would otherwise mix scores that are not comparable.
    """

    def compute_cells(scores: list[SampleScore]) -> Value:
        if not _has_single_provenance(scores):
            return {}
        cells = group_by_cell(map(_to_observation, scores))
        estimates = list(iter_estimates(_get_mode(scores[0]).by_length, cells))
        # The estimates are in ascending order of bin, so each key keeps its longest bin.
        last_bins = {(item.statistic, item.cell.needles): item.cell.bin for item in estimates}
        single_bin_estimates = [item for item in estimates if item.statistic.span == "bin"]
        # A cumulative score or an AUC is shown only up to 128k, up to 1m and up to the longest bin.
        multi_bin_estimates = [
            item
            for item in estimates
            if item.statistic.span != "bin"
            and item.cell.bin in (*HEADLINE_BINS, last_bins[item.statistic, item.cell.needles])
        ]
        values = {**_to_metric_values(item) for item in single_bin_estimates + multi_bin_estimates}
        return {name: value for name, value in values.items() if value is not None}

    return compute_cells


def _get_mode(score: SampleScore) -> Mode:
    """Return the `mode` that a sample ran in. A sample without MRCR metadata ran in `chat`."""
    metadata = SampleMetadata.parse(score.sample_metadata)
    return MODES[metadata.variant.mode if metadata else "chat"]


def _has_single_provenance(scores: Sequence[SampleScore]) -> bool:
    """Return whether all samples have MRCR metadata, and their provenances are equal.

    `Provenance.files` is ignored, because each sample lists only the file that it was read from.
    """
    metadata_records = [SampleMetadata.parse(score.sample_metadata) for score in scores]
    # An entry is None for a sample without MRCR metadata, and otherwise a non-empty dictionary.
    provenances = [
        record and (record.provenance or {}) | {"files": None} for record in metadata_records
    ]
    # `any` rejects a list that is empty or all None. `count` checks that all entries are equal.
    return any(provenances) and provenances.count(provenances[0]) == len(provenances)


def _to_observation(score: SampleScore) -> Observation:
    """Convert a score to an `Observation`.

    Samples without MRCR metadata all go in one placeholder cell.
    """
    values = cast(Values, score.score.value)
    if metadata := SampleMetadata.parse(score.sample_metadata):
        return Observation.from_metadata(metadata, values)
    conversation = (score.score.metadata or {})["conversation"]
    return Observation(Cell(needles=0, bin=0), conversation, str(score.sample_id), values)


def _to_metric_values(bin_estimate: BinEstimate) -> dict[str, float | None]:
    """Return an estimate's values by metric name, such as `8n-128k` and `8n-128k-stderr`.

    The result is empty if the statistic could not be estimated, as when no sample in the cell fit
    in the context window.
    """
    statistic, cell, estimate, _ = bin_estimate
    if not isinstance(estimate, Estimate):
        return {}
    # `POINTWISE` is the mean score of a cell's samples that fit in the context window.
    if statistic is POINTWISE:
        return {str(cell): estimate.value, f"{cell}-stderr": estimate.stderr}
    if statistic.span != "bin":
        return {f"{cell.needles}n-{statistic.name}-{format_bin(cell.bin)}": estimate.value}
    name, (low, high) = f"{cell}-{statistic.name}", statistic.compute_interval(estimate)
    return {name: estimate.value, f"{name}-ci_low": low, f"{name}-ci_high": high}
