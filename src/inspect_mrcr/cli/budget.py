"""`plan --budget`: the largest run that a budget allows, and the command that starts that run."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from functools import cache
from io import StringIO

from inspect_ai import Task

from inspect_mrcr.bins import format_bin
from inspect_mrcr.cli.billing import Prices
from inspect_mrcr.cli.shared_options import build_task, resolve_task
from inspect_mrcr.cli.workload import Plan
from inspect_mrcr.console import format_count
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.limits import MAX_PER_CELL
from inspect_mrcr.options import format_argument
from inspect_mrcr.report.text.document import Note
from inspect_mrcr.samples import read_task_samples


def plan_largest_run(
    task_name: str,
    task_arguments: Sequence[str],
    plan_task: Callable[[Task], Plan],
    budget: float,
    prices: Prices,
) -> tuple[Plan, list[Note]]:
    """Find the largest `per_cell` whose cost with caching is at most `budget`.

    Args:
        task_name: The command's TASK argument.
        task_arguments: The command's `-T` arguments. A `per_cell` among them is an upper limit.
        plan_task: A function that returns the plan of a task.
        budget: The maximum cost, in the same currency as `prices`.

    Returns:
        The plan of that run, and notes that give its cost and its `inspect eval` command.

    Raises:
        ParameterError: If one sample per cell costs more than `budget`.
    """
    registry_name, parameters = resolve_task(task_name, task_arguments)
    task = build_task(task_name, task_arguments)
    _, provenance, context_window = read_task_samples(task)
    max_per_cell = MAX_PER_CELL
    # The generator can make any number of samples, but other data has a fixed number of rows.
    if provenance.pool is None or "per_cell" in parameters:
        max_per_cell = max(workload.samples for workload in plan_task(task).cells.values())

    @cache
    def plan_run(per_cell: int) -> Plan:
        # Building a task prints its sample counts. They are hidden, because many values are tried.
        with redirect_stderr(StringIO()):
            return plan_task(build_task(task_name, [*task_arguments, f"per_cell={per_cell}"]))

    _validate_budget(plan_run(1), budget, prices)
    per_cell = _search_per_cell(
        lambda per_cell: plan_run(per_cell).total.cost(prices, cached=True), budget, max_per_cell
    )
    plan = plan_run(per_cell)
    parameters["per_cell"] = per_cell
    if plan.window != context_window:
        parameters["context_window"] = plan.window
    flags = [*("-T", f"{name}={format_argument(value)}") for name, value in parameters.items()]
    command = shlex.join(["inspect", "eval", f"inspect_mrcr/{registry_name}", *flags])
    return plan, [
        *_describe_cost(plan, budget, prices),
        Note("Add your --model to this command:"),
        Note(command),
    ]


def _validate_budget(smallest_plan: Plan, budget: float, prices: Prices) -> None:
    """Raise `ParameterError` if `smallest_plan`, with one sample per cell, exceeds `budget`.

    The message suggests the bins that `budget` can pay for, if there are any.
    """
    costs = [
        (cell.bin, workload.cost(prices, cached=True))
        for cell, workload in smallest_plan.cells.items()
    ]
    if (min_cost := sum(cost for _, cost in costs)) <= budget:
        return
    affordable_bins = [
        format_bin(max_bin)
        for max_bin in sorted({upper_bound for upper_bound, _ in costs})
        if sum(cost for upper_bound, cost in costs if upper_bound <= max_bin) <= budget
    ]
    alternative = f", or select -T bins={','.join(affordable_bins)}" if affordable_bins else ""
    raise ParameterError(
        f"--budget {budget:g} is below {min_cost:,.2f}, the cost of one sample per cell. "
        f"Increase --budget{alternative}."
    )


def _search_per_cell(get_cost: Callable[[int], float], budget: float, max_per_cell: int) -> int:
    """Return the largest `per_cell` up to `max_per_cell` whose cost is within `budget`.

    `get_cost` is slow, and its result is almost linear in `per_cell`. So this uses the secant
    method: each value to try is extrapolated from the last two, which takes fewer calls than
    bisection. The cost of `per_cell=1` must be within `budget`.
    """
    # The result is always between `low` and `high`, inclusive.
    low, high = 1, max_per_cell
    previous_per_cell, previous_cost = 0, 0.0
    per_cell, cost = 1, get_cost(1)
    while low < high:
        slope = (cost - previous_cost) / (per_cell - previous_per_cell)
        estimate = per_cell + (budget - cost) / slope if slope else (low + high) / 2
        previous_per_cell, previous_cost = per_cell, cost
        per_cell = int(min(max(estimate, low + 1), high))
        cost = get_cost(per_cell)
        low, high = (per_cell, high) if cost <= budget else (low, per_cell - 1)
    return low


def _describe_cost(plan: Plan, budget: float, prices: Prices) -> Iterator[Note]:
    """Yield notes that state the cost of `plan`, and warn if that cost could exceed `budget`."""
    if (uncached_cost := plan.total.cost(prices, cached=False)) > budget:
        yield Note(
            f"This plan relies on prompt caching. Without it, the cost is {uncached_cost:,.2f}.",
            warning=True,
        )
        yield Note("If the model has no prompt cache, plan with --cache-write 1 --cache-read 1.")
    cost = plan.total.cost(prices, cached=True)
    count_text = format_count(plan.total.samples, "sample")
    summary = (
        f"The largest run within {budget:,.2f} has {count_text} and costs {cost:,.2f}."
        if prices.long
        else f"This run of {count_text} costs at least {cost:,.2f}, and may exceed {budget:,.2f}."
    )
    yield Note(summary, warning=prices.long is None)
