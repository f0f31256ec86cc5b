"""The `inspect-mrcr` commands. Each module holds one command and its Python function."""

# The import is lazy so that importing one command's function does not import the other commands.
lazy from inspect_mrcr.cli.command_group import main

__all__ = ["main"]
