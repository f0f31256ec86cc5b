"""The checks that a file's rows must pass before a run.

Which checks apply depends on where the file came from, and the same bytes can come from the
publisher or from anywhere else. The checks therefore run on the file's index in every run, and
their result is not cached.
"""

from collections.abc import Sequence
from pathlib import Path

from inspect_mrcr.console import format_count, print_notice
from inspect_mrcr.data.cache import IndexEntry
from inspect_mrcr.errors import DataError
from inspect_mrcr.limits import MAX_NEEDLES
from inspect_mrcr.prompts.dialects import DIALECTS

# The labels, such as `Assistant:`, that end a single-message prompt.
_SPEAKER_LABELS = tuple(f"{dialect.speaker}:" for dialect in DIALECTS.values())


def check_rows(
    path: Path, entries: Sequence[IndexEntry], is_official: bool, is_download: bool
) -> None:
    """Reject a file that would give wrong scores, and print notices about unusual rows.

    Args:
        is_official: Whether the file is the publisher's original, which is never rejected.
        is_download: Whether the file was downloaded from the publisher or a mirror. No user has
            edited such a file, so it is not checked for modifications.

    Raises:
        DataError: If a row is invalid. The message names the first such row and the cause.
    """
    rows = dict(enumerate(entries, 1))
    unparsed_row_numbers = [row_number for row_number in rows if rows[row_number].dialect is None]
    unmatched_row_numbers = [
        row_number for row_number in rows if rows[row_number].is_answer_unmatched
    ]
    half_row_count = len(rows) / 2
    is_mostly_unparsed = len(unparsed_row_numbers) > half_row_count
    if not is_official:
        for row_number, entry in rows.items():
            modification_error = (
                None if is_download else _find_modification(entry, is_mostly_unparsed)
            )
            if error := modification_error or _find_invalid_field(entry):
                raise DataError(f"{path}, row {row_number}: {error}.")
    if unmatched_row_numbers and not (is_official or is_download):
        unmatched_message = (
            f"{path} has {format_count(len(unmatched_row_numbers), 'row')} whose answer is not a "
            f"passage of its conversation (the first is row {unmatched_row_numbers[0]})."
        )
        # 5% of the answers in OpenAI's v1 are wrong as published, so a file is rejected only if
        # more than half of its answers, and more than one, match no passage.
        if len(unmatched_row_numbers) > max(1, half_row_count):
            raise DataError(
                f"{unmatched_message} Use data whose answers were not edited or converted."
            )
        print_notice(f"{unmatched_message} No reply to such a row can be correct.")
    if unparsed_row_numbers:
        print_notice(
            f"{path} has {format_count(len(unparsed_row_numbers), 'row')} whose question cannot be "
            f"parsed (the first is row {unparsed_row_numbers[0]}). "
            "Such a row is graded without a diagnosis."
        )


def _find_modification(entry: IndexEntry, is_mostly_unparsed: bool) -> str | None:
    """Return an error message if a row's text was modified after publication, or else None."""
    if entry.dialect is None and "\r\n" in entry.question[-20:]:
        return (
            "the newlines inside the prompt were converted to CRLF, which can change the scores. "
            "Use a file that no editor or git setting has converted"
        )
    # Published data may have a few rows with an unusual but complete question, so an unparsed
    # question is an error only if it is incomplete or if most of the file's questions are unparsed.
    if entry.dialect is None and (is_mostly_unparsed or not _is_complete_question(entry)):
        return (
            f"the prompt ends in {entry.question[-60:]!r}, not in an MRCR question. It was "
            "reworded or truncated (spreadsheets keep only 32,767 characters of a cell). "
            "Use data with the exact prompts"
        )
    if entry.is_answer_truncated:
        return f"the answer is truncated to {len(entry.answer):,} characters. Use the full answers"
    if entry.has_whitespace_mismatch:
        return (
            "the answer differs from its passage in whitespace, so a correct reply would not "
            "score 1. Use data whose answers were not stripped and whose newlines are unchanged"
        )
    if entry.is_question_inline and entry.question.endswith(" "):
        return "the question has a trailing space. Remove it, or download the data again"
    return None


def _is_complete_question(entry: IndexEntry) -> bool:
    """Return whether an unparsed question has the prefix, and ends in a speaker label or "."."""
    has_ending = entry.question.rstrip().endswith(
        _SPEAKER_LABELS if entry.is_question_inline else "."
    )
    return has_ending and entry.prefix in entry.question


def _find_invalid_field(entry: IndexEntry) -> str | None:
    """Return an error message if a row's prefix or needle count is invalid, or else None."""
    remediation = "Remove any extra space, or download the data again"
    if not entry.answer.startswith(entry.prefix):
        return (
            f"the answer starts with {entry.answer[:20]!r}, not with its prefix "
            f"{entry.prefix!r}. {remediation}"
        )
    if entry.dialect and f" {entry.prefix} " not in entry.question:
        return (
            f"the answer starts with {entry.prefix!r}, which is not the prefix in the question "
            f"{entry.question[:40]!r}. {remediation}"
        )
    if not 1 <= entry.needles <= MAX_NEEDLES:
        return (
            f"the row has no needle count, and its text has {entry.needles} needles, not 1 to "
            f"{MAX_NEEDLES}. Add the column n_needles"
        )
    return None
