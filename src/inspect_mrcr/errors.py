"""The package's exception types."""

import click


class MRCRError(click.ClickException, ValueError):
    """Base class of the package's errors. The message states the problem and how to fix it.

    It is a `ClickException` so that `inspect` and `inspect-mrcr` print it without a traceback.
    """

    exit_code = 2


class ParameterError(MRCRError):
    """A task parameter, function argument or command-line option is not valid."""


class DataError(MRCRError):
    """A dataset, or a file of passages, replies or published scores, cannot be fetched or used."""


class LogError(MRCRError):
    """An eval log cannot be read, or cannot be reported or compared as requested."""


class OutputError(MRCRError):
    """An output file or a cache entry cannot be written."""


class ServerError(MRCRError):
    """A model call returned nothing that can be scored. A retry sends the sample again."""
