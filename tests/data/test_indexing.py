import errno
import json
import subprocess
import sys

import pytest

from inspect_mrcr import MRCRError, google_mrcr_v2, openai_mrcr_v2
from inspect_mrcr.data.google import GooglePublisher
from tests.data.helpers import (
    GOOGLE_CSV,
    GOOGLE_ROWS,
    OPENAI_ROWS,
    expect_error,
    get_specs,
    load_google_task,
    transform_prompts,
    write_file,
)
from tests.support.file_layouts import encode_jsonl, write_jsonl
from tests.support.synthetic_data import get_row_messages, make_google_rows, save_rows

# Each file's content, and the values that its error message must report.
INVALID_FILES = {
    # The replacement removes the second half of an emoji's surrogate pair.
    "surrogate.jsonl": (encode_jsonl(GOOGLE_ROWS).replace(b"\\udf0a", b""), ["row 1", "surrogate"]),
    "keyed.json": (json.dumps(dict(enumerate(GOOGLE_ROWS))).encode(), ["queries", "'0,1,2,3'"]),
    "empty.csv": (b"", ["no rows"]),
    "header.csv": (GOOGLE_CSV.partition(b"\n")[0], ["no rows"]),
    "column.csv": (GOOGLE_CSV.replace(b"answer,", b"reply,", 1), ["column answer"]),
}


def list_index_suffixes(tmp_path):
    return [path.suffix for path in tmp_path.glob("cache/*/indexes/*")]


@pytest.mark.parametrize("name", INVALID_FILES)
def test_indexing_rejects_invalid_file_and_stores_no_index(name, tmp_path):
    content, expected_values = INVALID_FILES[name]
    with expect_error(name, *expected_values):
        load_google_task(write_file(tmp_path / name, content))
    assert list_index_suffixes(tmp_path) == []


def test_indexing_rejects_prompt_that_ends_in_assistant_message(tmp_path):
    rows = transform_prompts(lambda messages: messages[:-1])
    with expect_error("row 1", "user message"):
        openai_mrcr_v2(data=write_jsonl(tmp_path / "x.jsonl", rows))


def test_indexing_error_suggests_other_task_when_file_has_its_columns(data, tmp_path):
    with expect_error("run openai_mrcr_v2"):
        google_mrcr_v2(data=data)
    with expect_error("run google_mrcr_v2"):
        openai_mrcr_v2(data=save_rows(tmp_path / "google.csv", GOOGLE_ROWS))


def test_indexing_error_suggests_other_task_when_prompt_has_its_format(tmp_path):
    google_rows = [
        {"messages": [{"role": "user", "content": row["queries"]}], "answer": row["answer"]}
        for row in GOOGLE_ROWS
    ]
    with expect_error("row 1", "run google_mrcr_v2"):
        openai_mrcr_v2(data=write_jsonl(tmp_path / "google.jsonl", google_rows))
    openai_rows = [{"messages": row["prompt"], "answer": row["answer"]} for row in OPENAI_ROWS]
    with expect_error("row 1", "run openai_mrcr_v2"):
        load_google_task(write_jsonl(tmp_path / "openai.jsonl", openai_rows))


def test_indexing_preserves_control_characters_in_google_prompt(tmp_path):
    unusual_text = "<|endoftext|>\r\n\r\x00\ufeff\u2028 NaN"
    rows = [
        row | {"queries": row["queries"].replace("Hello.", unusual_text)} for row in GOOGLE_ROWS
    ]
    specs = get_specs(load_google_task(save_rows(tmp_path / "rows.csv", rows)))
    expected = sorted([("user", row["queries"])] for row in rows)
    assert sorted(spec.load() for spec in specs) == expected


def test_indexing_preserves_special_token_in_openai_prompt(rows, tmp_path):
    row = rows[0] | {"prompt": rows[0]["prompt"].replace("Here", "<|endoftext|>\\r\\n")}
    (spec,) = get_specs(openai_mrcr_v2(data=save_rows(tmp_path / "rows.parquet", [row])))
    assert spec.load() == get_row_messages(row)


def test_indexing_stores_shared_conversation_once(tmp_path):
    path = save_rows(tmp_path / "rows.csv", make_google_rows(0, groups=25, pairs=100))
    google_mrcr_v2(needles=2, data=path)
    (index_path,) = tmp_path.glob("cache/*/indexes/*")
    # The file repeats the conversation in 50 rows (25 groups of 2 needles).
    assert index_path.stat().st_size < path.stat().st_size / 20


def test_indexing_rejects_file_that_is_modified_while_it_is_read(tmp_path, monkeypatch):
    path = write_file(tmp_path / "rows.csv", GOOGLE_CSV)
    parse_row = GooglePublisher.parse_row

    def touch_and_parse_row(publisher, record):
        path.touch()
        return parse_row(publisher, record)

    monkeypatch.setattr(GooglePublisher, "parse_row", touch_and_parse_row)
    with expect_error(path, "modified"):
        load_google_task(path)
    assert list_index_suffixes(tmp_path) == []


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), MRCRError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_indexing_leaves_no_file_when_interrupted(error, expected_type, tmp_path, monkeypatch):
    def raise_error(*_):
        raise error

    path = write_file(tmp_path / "rows.csv", GOOGLE_CSV)
    with monkeypatch.context() as patch:
        patch.setattr("zipfile.ZipFile.writestr", raise_error)
        with pytest.raises(expected_type):
            load_google_task(path)
    assert list_index_suffixes(tmp_path) == []
    assert len(load_google_task(path).dataset) == 4


def test_indexing_deletes_temporary_file_of_killed_process(tmp_path):
    path = write_file(tmp_path / "rows.csv", GOOGLE_CSV)
    script = (
        "import os, zipfile, inspect_mrcr\n"
        "zipfile.ZipFile.writestr = lambda *_: os._exit(9)\n"
        "inspect_mrcr.google_mrcr_v2(needles=2, data='rows.csv')"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert list_index_suffixes(tmp_path) == [".tmp"]
    assert len(load_google_task(path).dataset) == 4
    assert list_index_suffixes(tmp_path) == [".zip"]
