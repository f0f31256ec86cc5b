"""The pool file format: a table with the columns `format`, `topic`, `text` and optional `style`."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from inspect_mrcr.data.tables import Record, is_null, read_records
from inspect_mrcr.errors import DataError
from inspect_mrcr.limits import MAX_PASSAGE_CHARS
from inspect_mrcr.prompts.conversation import Request, Turn
from inspect_mrcr.prompts.dialects import DIALECTS

_COLUMNS = ("format", "topic", "text", "style")


def format_pool_line(turn: Turn, model: str) -> str:
    """Return the JSON line for `turn`, whose passage was written by `model`."""
    labels = {name: label for name, label in turn.request._asdict().items() if label is not None}
    return json.dumps({**labels, "text": turn.text, "model": model}, ensure_ascii=False) + "\n"


def is_valid_pool_turn(turn: Turn) -> bool:
    """Return whether `turn` is within the length limit, and can be written and parsed back.

    The turn must parse back unchanged in every prompt format that can use it.
    """
    return len(turn.text) <= MAX_PASSAGE_CHARS and all(
        dialect.can_round_trip(turn)
        for dialect in DIALECTS.values()
        if turn.request.style or not dialect.has_styles
    )


def read_pool(path: Path) -> list[Turn]:
    """Return the turns in a pool file. Of the rows that have the same text, the first is kept.

    Raises:
        DataError: If the file is missing or unreadable, or a row is not valid.
    """
    if not path.exists():
        raise DataError(f"pool={path} does not exist. Use builtin, openai or a JSON Lines file.")
    turns_by_text: dict[str, Turn] = {}
    for row_number, record in enumerate(read_records(path, _COLUMNS, default_format=".jsonl"), 1):
        try:
            turn = _parse_record(record)
        except ValueError as error:
            raise DataError(f"{path}, row {row_number}: {error}. Fix or remove the row.") from None
        turns_by_text.setdefault(turn.text, turn)
    return _unify_label_spellings([*turns_by_text.values()])


def _parse_record(record: Record) -> Turn:
    """Return the turn in a row, or raise `ValueError` with the reason that it is not valid."""
    has_style = record.get("style") and not is_null(record["style"])
    label_columns = ("format", "topic", "style") if has_style else ("format", "topic")
    for column in (*label_columns, "text"):
        if not isinstance(record.get(column), str) or not record[column].strip():
            raise ValueError(f'the column "{column}" is missing, blank or not text')
        # This raises for a lone surrogate, which JSON allows and no provider accepts.
        record[column].encode()
    turn = Turn(Request(*(record[column].strip() for column in label_columns)), record["text"])
    if not is_valid_pool_turn(turn):
        raise ValueError(
            f"the text has more than {MAX_PASSAGE_CHARS:,} characters or contains a request such "
            'as "User: Write a ...", or the format, topic and style cannot be parsed back from a '
            'request (for example, the format contains " about ")'
        )
    return turn


def _unify_label_spellings(turns: Sequence[Turn]) -> list[Turn]:
    """Replace each format, topic and style with its most frequent spelling.

    Otherwise `Poem` and `poem` would be different requests here, but the same request to a model,
    which would then count an extra needle.
    """
    label_counts = Counter(label for turn in turns for label in turn.request if label)
    # The most frequent spelling comes last, so it overwrites the others.
    sorted_labels = sorted(label_counts, key=lambda label: (label_counts[label], label))
    preferred_labels = {_normalize_label(label): label for label in sorted_labels}
    spellings = {label: preferred_labels[_normalize_label(label)] for label in label_counts}
    return [
        Turn(Request(spellings[format], spellings[topic], style and spellings[style]), text)
        for (format, topic, style), text in turns
    ]


def _normalize_label(label: str) -> str:
    """Remove differences in Unicode form, case, spacing and a final full stop."""
    return " ".join(normalize("NFKC", label).casefold().split()).removesuffix(".")
