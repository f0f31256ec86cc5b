"""Notices and progress bars. They go to standard error, so that results can be piped."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress


def print_notice(text: str) -> None:
    """Print `text` to standard error."""
    print(text, file=sys.stderr)


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return text such as `1 sample` or `1,200 samples`. Pass `plural` for an irregular noun."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


@contextmanager
def show_progress(title: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that sets the completed part of `total`."""
    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        task_id = progress.add_task(escape(title), total=total)
        yield lambda completed_amount: progress.update(task_id, completed=completed_amount)


def track_progress[Item](items: Collection[Item], title: str) -> Iterator[Item]:
    """Yield `items` while showing a progress bar."""
    with show_progress(title, len(items)) as set_completed:
        for completed_count, item in enumerate(items, 1):
            yield item
            set_completed(completed_count)
