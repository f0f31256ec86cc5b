"""The results of a set of logs, with one row for each estimate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

from inspect_mrcr.bins import Cell, format_bin
from inspect_mrcr.console import print_notice
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.options import PathName
from inspect_mrcr.report.reading.joining import group_logs
from inspect_mrcr.report.reading.logs import read_logs
from inspect_mrcr.report.reading.naming import assign_display_names
from inspect_mrcr.report.reading.runs import Run, RunGroup
from inspect_mrcr.report.references import explain_incomparability, read_references
from inspect_mrcr.report.result_row import ResultRow
from inspect_mrcr.stats.estimators import (
    USABLE_THRESHOLD,
    UsableContext,
    find_usable_context,
    iter_estimates,
)
from inspect_mrcr.stats.intervals import Estimate, Observation


@dataclass(frozen=True)
class Results:
    """The runs in a set of logs, grouped into tables. Use `read_results` to create an instance.

    Attributes:
        tables: One group of runs for each table of the report. The runs in a group have the same
            eval configuration, so their scores are comparable.
        threshold: The score, as a fraction, that every bin must reach to count as usable context.
        relative: Whether `threshold` is multiplied by the score of the first bin.
        references: The requested published scores, whether or not they match a run.
        unreadable: An error message for each log file that could not be read and was left out.
    """

    tables: Sequence[RunGroup]
    threshold: float
    relative: bool = False
    references: Sequence[ResultRow] = ()
    unreadable: Sequence[str] = ()

    @cached_property
    def figures(self) -> list[ResultRow]:
        """All result rows, which are the rows of the CSV. They are numbers, not plots.

        Each table's rows are followed by the published scores that match them. If there is no
        table, the list has all of `references`. `pandas.DataFrame(results.figures)` accepts the
        list.
        """
        rows = [] if self.tables else [*self.references]
        for table_number, group in enumerate(self.tables, 1):
            rows += self.select_rows(group.runs)
            rows += [row._replace(table=table_number) for row in self.find_references(group)]
        return rows

    @cached_property
    def _rows_by_run(self) -> dict[Run, list[ResultRow]]:
        """Each run's rows, ordered by needle count, statistic and bin."""
        return {
            run: [*self._iter_rows(group, run, needles) for needles in run.needle_counts]
            for group in self.tables
            for run in group.runs
        }

    def select_rows(self, runs: Sequence[Run], statistic: str | None = None) -> list[ResultRow]:
        """Return the rows of `runs`. If `statistic` is not None, return only its rows."""
        return [
            row
            for run in runs
            for row in self._rows_by_run[run]
            if statistic in (None, row.statistic)
        ]

    def find_references(self, group: RunGroup) -> list[ResultRow]:
        """Return the published scores whose dataset and `measure` match a row of `group`."""
        measures = {row.measure for run in group.runs for row in self._rows_by_run[run]}
        references = [] if explain_incomparability(group) else self.references
        return [
            reference
            for reference in references
            if reference.dataset == group.provenance.dataset and reference.measure in measures
        ]

    def _iter_rows(self, group: RunGroup, run: Run, needles: int) -> Iterator[ResultRow]:
        """Yield the rows of one needle count of `run`."""
        template = ResultRow(
            **group.provenance.model_dump(include={*ResultRow._fields} - {"tools"}),
            model=run.name,
            tools=group.tools,
            needles=needles,
            statistic="",
            bin="",
            within=False,
            chance=group.compute_chance(needles) if group.mode.grades_replies else None,
            unscored=run.unscored,
            table=self.tables.index(group) + 1,
            fit_unchecked=run.sample_table.count_samples(lambda score: score.fit_unchecked),
            share_sent=run.fraction_sent,
            usable_at=run.search.threshold if run.search else None,
        )
        cells = {cell: samples for cell, samples in run.cells.items() if cell.needles == needles}
        if not group.is_search:
            yield from _iter_estimate_rows(template, group, run, cells)
        usable_context = self._find_usable_context(group, run, needles)
        # A usable context of 0 tokens is reported only if it is exact. As a lower bound, 0 says
        # nothing.
        if usable_context and (usable_context.tokens or usable_context.exact):
            yield template._replace(
                **_count_samples([*cells[cell] for cell in cells]),
                statistic="usable_context",
                bin=format_bin(usable_context.tokens) if usable_context.tokens else "",
                value=usable_context.tokens,
                lower_bound=not usable_context.exact,
            )

    def _find_usable_context(self, group: RunGroup, run: Run, needles: int) -> UsableContext | None:
        """Return the usable context of `run` for a needle count.

        The result is None if the variant does not define a usable context, or if the run used
        `usable_at` and ended before it found the usable context.
        """
        if not group.provenance.has_usable_context:
            return None
        if not group.is_search:
            return find_usable_context(run.cells, needles, self.threshold, self.relative)
        searches = run.search.searches if run.search else []
        usable_contexts = {search.needles: search.usable for search in searches if search.finished}
        return usable_contexts.get(needles)


def read_results(
    *logs: PathName,
    threshold: float = USABLE_THRESHOLD,
    relative: bool = False,
    published: bool = False,
    reference: PathName | Sequence[PathName] = (),
    only: str | Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
) -> Results:
    """Read log files and directories, at any path that Inspect can read.

    Args:
        *logs: Files and directories. Other evals' logs in a directory are ignored. With no logs,
            the results list only the published scores.
        threshold: The score that every bin must reach to count as usable context.
        relative: Whether to multiply `threshold` by the score at `8k` or, if `8k` was not run, by
            the score in the shortest bin.
        published: Whether to show the vendors' published scores that come with this package beside
            the runs that are comparable with them.
        reference: One or more CSV files of further published scores.
        only: One or more substrings. If given, a published score is kept only if its model's name
            contains one of them.
        rename: New names for runs, keyed by the names that the report gives them.

    Raises:
        ParameterError: If an argument is not valid, or there is nothing to report.
        LogError: If a named log cannot be read, or `logs` has no MRCR log.
        DataError: If a file in `reference` cannot be read.
    """
    if not 0 < threshold <= 1:
        raise ParameterError(
            f"threshold={threshold} is not a fraction above 0 and at most 1. Write 0.8 for 80%."
        )
    references = read_references(published, ensure_sequence(reference), ensure_sequence(only))
    if not logs and not references:
        raise ParameterError(
            "No logs were given. Name a log or a directory of logs, or pass --published to list "
            "the published scores."
        )
    parsed_logs, errors = read_logs(logs) if logs else ([], [])
    unreadable = [error.message for error in errors]
    for message in unreadable:
        print_notice(f"{message} The file is left out.")
    groups = group_logs(parsed_logs)
    assign_display_names(groups, rename or {})
    return Results(groups, threshold, relative, references, unreadable)


def ensure_sequence[Item: PathName](value: Item | Sequence[Item]) -> Sequence[Item]:
    """Wrap a single string or path in a list, and return a sequence of them unchanged."""
    return [value] if isinstance(value, str | PathLike) else value  # type: ignore[list-item]


def _iter_estimate_rows(
    template: ResultRow, group: RunGroup, run: Run, cells: Mapping[Cell, Sequence[Observation]]
) -> Iterator[ResultRow]:
    """Yield a copy of `template` for each statistic and bin of `cells`."""
    for statistic, cell, estimate, samples in iter_estimates(group.mode.by_length, cells):
        row = template._replace(
            statistic=statistic.name, bin=format_bin(cell.bin), **_count_samples(samples)
        )
        if statistic.span == "bin":
            usage = run.usage_by_cell[cell]
            row = row._replace(
                chance=group.compute_chance(*cell) if group.mode.grades_replies else None,
                input_tokens=usage.input_tokens,
                cost_per_sample=usage.cost_per_sample,
                answer_seen=usage.answer_seen,
            )
        if isinstance(estimate, Estimate):
            low, high = statistic.compute_interval(estimate)
            yield row._replace(
                value=estimate.value, ci_low=low, ci_high=high, within=estimate.within
            )
        else:
            yield row._replace(withheld=estimate.reason if row.n_fit else "")


def _count_samples(samples: Sequence[Observation]) -> dict[str, Any]:
    """Return the columns `n` and `n_fit` for `samples`."""
    return {"n": len(samples), "n_fit": sum(sample.values["fit"] > 0 for sample in samples)}
