"""Terminal output that several commands share."""

from collections.abc import Iterable

import click

from inspect_mrcr.report.text.document import Block, render_terminal


def print_blocks(blocks: Iterable[Block]) -> None:
    """Print tables and notes on standard output."""
    click.echo(render_terminal([*blocks], styled=True), nl=False)


def strip_exception_type(sample_error: str) -> str:
    """Return the message of an error that Inspect recorded as `ServerError('message')`."""
    # The slice removes the opening quote, and the closing quote and parenthesis.
    return sample_error.partition("(")[2][1:-2] or sample_error
