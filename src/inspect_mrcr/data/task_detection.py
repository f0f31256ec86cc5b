"""Detects which task reads a local dataset, for commands that receive data and no task."""

from collections.abc import Sequence
from pathlib import Path

from inspect_mrcr.data.file_discovery import FORMAT_SUFFIX, HUB_SCHEME, find_data_files
from inspect_mrcr.data.google import GooglePublisher
from inspect_mrcr.data.openai import V1, V2, detect_release
from inspect_mrcr.data.rows import MESSAGE_COLUMNS, InvalidRowError, read_messages
from inspect_mrcr.prompts.dialects import find_question
lazy from inspect_mrcr.data.hub import download_hub_dataset
lazy from inspect_mrcr.data.tables import read_column_names, read_records


def is_data_location(name: str) -> bool:
    """Return whether a command-line argument names a data file, a directory or a hub URI."""
    return (
        name.startswith(HUB_SCHEME)
        or FORMAT_SUFFIX.search(name) is not None
        or Path(name).expanduser().is_dir()
    )


def detect_task(data: str) -> str:
    """Return the name of the task that reads `data`.

    If its files belong to several tasks, the precedence is OpenAI's v2, OpenAI's v1, and Google's.
    The default is OpenAI's v2.

    Raises:
        DataError: If `data` does not exist or cannot be read.
    """
    google = GooglePublisher()
    task_names: list[str | None] = []

    def select_hub_file(path: Path) -> bool:
        """Record the task that a file's path identifies, and return whether to download it."""
        # A file is downloaded only if its path does not identify the task, because its columns are
        # then needed. Any other file is left for the task, which may not select it.
        task_names.append(google.name if google.get_file_cells(path) else detect_release(path)[0])
        return task_names[-1] is None

    if data.startswith(HUB_SCHEME):
        paths = download_hub_dataset(data, select_hub_file)
    else:
        paths = find_data_files(Path(data).expanduser())
    for path in paths:
        columns = read_column_names(path, ("prompt", *google.columns))
        if _is_google_data(path, columns):
            task_names.append(google.name)
        elif any(column in ("prompt", *MESSAGE_COLUMNS) for column in columns):
            task_names.append(detect_release(path, columns)[0] or V2.name)
    return next((name for name in (V2.name, V1.name, google.name) if name in task_names), V2.name)


def _is_google_data(path: Path, columns: Sequence[str]) -> bool:
    """Return whether a file has Google's columns, or Google's prompt format in its first row."""
    if "queries" in columns or ("context" in columns and "question" in columns):
        return True
    message_columns = [column for column in MESSAGE_COLUMNS if column in columns]
    if not message_columns:
        return False
    try:
        first_record = next(read_records(path, message_columns), {})
        located_question = find_question(read_messages(first_record, message_columns[0]))
    except InvalidRowError:
        # The error is ignored here, because the task reports it when it reads the row.
        return False
    return located_question is not None and located_question.dialect.grader == "google"
