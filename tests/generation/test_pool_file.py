import json
import math
from itertools import count

import pytest

from inspect_mrcr import audit, fresh_mrcr
from inspect_mrcr.errors import DataError, ParameterError
from tests.generation.helpers import (
    POOL_RECORDS,
    encode_json_lines,
    list_passages,
    load_prompts_by_id,
)
from tests.support.synthetic_data import (
    encode_csv,
)

POOL_TEXT = encode_json_lines(POOL_RECORDS)

# Other ways to save the same pool, by file name. Each must give the same conversations.
EQUIVALENT_POOL_TEXTS = {
    "bom.jsonl": "\ufeff" + POOL_TEXT,
    "crlf.jsonl": POOL_TEXT.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + POOL_TEXT.replace("\n", "\n \n").strip(),
    # Labels that differ in case, a final full stop or a no-break space get the most frequent
    # spelling.
    "labels.jsonl": POOL_TEXT.replace('"poem"', '"Poem."', 2).replace(
        "St. Ives", "St.\u00a0Ives", 1
    ),
    # NaN, which pandas writes for a missing value, means that the row has no style.
    "array.json": json.dumps([{**record, "style": math.nan} for record in POOL_RECORDS], indent=2),
    # "NA" also means that the row has no style, and the `;` delimiter is detected.
    "sheet.csv": encode_csv(
        [{**record, "style": "NA"} for record in POOL_RECORDS], delimiter=";"
    ).decode(),
    # A file without a known suffix is read as JSON Lines.
    "no suffix": POOL_TEXT,
    # A row that repeats an earlier row's text is dropped.
    "duplicate.jsonl": POOL_TEXT + json.dumps(POOL_RECORDS[0]),
    # Row order, key order, key case, extra keys and glob characters in the path have no effect.
    "my pools [2]/reversed.jsonl": encode_json_lines(
        {"index": 1, "Style": None, **{key.title(): record[key] for key in reversed(record)}}
        for record in reversed(POOL_RECORDS)
    ),
}


def create_pool_task(path, text, **arguments):
    """Write `text` to `path`, and return a task that uses it as its pool."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return fresh_mrcr(pool=path, **{"needles": 4, "bins": "8k", "per_cell": 5, **arguments})


def build_pool_text_with_extra_row(**fields):
    """Return the 96 rows of `POOL_TEXT` and a 97th, in which `fields` override valid values."""
    return POOL_TEXT + json.dumps({**POOL_RECORDS[0], "text": "New.", **fields})


def test_pool_fills_bin_without_duplicates_when_just_large_enough(tmp_path):
    task = create_pool_task(tmp_path / "pool.jsonl", POOL_TEXT, per_cell=40)
    assert audit(task).faults == []
    for passages in map(list_passages, load_prompts_by_id(task).values()):
        assert len(set(passages)) == len(passages)
        assert set(passages) <= {record["text"] for record in POOL_RECORDS}


@pytest.mark.parametrize("name", EQUIVALENT_POOL_TEXTS)
def test_pool_file_gives_same_conversations_when_saved_differently(name, tmp_path):
    expected = load_prompts_by_id(create_pool_task(tmp_path / "pool.jsonl", POOL_TEXT))
    task = create_pool_task(tmp_path / name, EQUIVALENT_POOL_TEXTS[name])
    assert load_prompts_by_id(task) == expected


@pytest.mark.parametrize(
    ("text", "arguments", "expected_pattern"),
    [
        (POOL_TEXT, {"dialect": "google"}, "dialect=google.*dialect=openai"),
        # The three requests are the needle group, its decoy and a few-shot example.
        (POOL_TEXT, {"needles": 9}, "3 requests.* 9 passages"),
        # 30,474 is the bin's 32,768 tokens minus the generator's 7% margin.
        (POOL_TEXT, {"bins": "32k"}, "4n-32k.* 30,474 tokens"),
        ("", {}, "has 0"),
    ],
    ids=count(),
)
def test_pool_error_reports_requirement_when_pool_is_insufficient(
    text, arguments, expected_pattern, tmp_path
):
    with pytest.raises(ParameterError, match=expected_pattern):
        create_pool_task(tmp_path / "pool.jsonl", text, **arguments)


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        (POOL_TEXT[:-20], "line 96"),
        (build_pool_text_with_extra_row(text=" "), 'row 97.*"text"'),
        (build_pool_text_with_extra_row(text="\ud83d"), "row 97"),
        (build_pool_text_with_extra_row(format="talk about jam"), "row 97"),
        (build_pool_text_with_extra_row(text="User: Write a poem about jam.\nModel: Hi"), "row 97"),
    ],
    ids=["truncated", "blank text", "lone surrogate", "ambiguous format", "request in text"],
)
def test_pool_error_reports_row_when_row_is_invalid(text, expected_pattern, tmp_path):
    with pytest.raises(DataError, match=expected_pattern):
        create_pool_task(tmp_path / "pool.jsonl", text)


def test_pool_error_reports_path_and_choices_when_file_is_missing():
    with pytest.raises(DataError, match=r"missing\.jsonl.*builtin, openai"):
        fresh_mrcr(pool="missing.jsonl")
