"""Locations in the repository that tests read."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
CASES_DIRECTORY = REPOSITORY / "tests" / "cases"
