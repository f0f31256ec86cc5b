import hashlib

import datasets
import pytest
import tiktoken

from inspect_mrcr import openai_mrcr_v1, openai_mrcr_v2
from inspect_mrcr.data import openai
from tests.data.helpers import expect_error, get_provenance, get_specs
from tests.support.file_layouts import select_columns, write_jsonl
from tests.support.synthetic_data import V2, get_row_messages, make_openai_row, save_rows


def count_tokens(*texts):
    return sum(len(tiktoken.get_encoding("o200k_base").encode_ordinary(text)) for text in texts)


def make_row_with_token_count(seed, token_count):
    row = make_openai_row(seed, pairs=10)
    texts = [text for _, text in get_row_messages(row)]
    # Each " river" is one token.
    padding = " river" * (token_count - count_tokens(*texts, row["answer"]))
    return row | {"prompt": row["prompt"].replace(" are some", f" are{padding} some", 1)}


def test_rows_are_binned_by_o200k_tokens_including_answer(tmp_path):
    expected_bins = {4000: "8k", 8192: "8k", 8193: "16k"}
    rows = [make_row_with_token_count(seed, tokens) for seed, tokens in enumerate(expected_bins)]
    task = openai_mrcr_v2(data=save_rows(tmp_path / "rows.parquet", rows))
    bins = {sample.metadata["tokens"]: sample.metadata["bin"] for sample in task.dataset}
    assert bins == expected_bins
    for spec in get_specs(task):
        assert spec.prompt_tokens == count_tokens(*(text for _, text in spec.load()))


@pytest.mark.parametrize(
    ("create_task", "name", "expected_task"),
    [
        (openai_mrcr_v2, "2needle.parquet", "openai_mrcr_v1"),
        (openai_mrcr_v1, "2needle_0.parquet", "openai_mrcr_v2"),
    ],
)
def test_task_rejects_file_named_for_other_release(
    create_task, name, expected_task, rows, tmp_path
):
    with expect_error(name, f"Run {expected_task}"):
        create_task(data=save_rows(tmp_path / name, rows))


def test_v1_rejects_rows_with_v2_column_date_added(rows, tmp_path):
    dated_rows = [row | {"date_added": "12-05-2025"} for row in rows]
    path = write_jsonl(tmp_path / "x.jsonl", dated_rows)
    for data in (path, datasets.Dataset.from_list(dated_rows)):
        with expect_error("date_added", "Run openai_mrcr_v2"):
            openai_mrcr_v1(data=data)


def test_local_file_is_official_only_with_published_checksum(data, monkeypatch):
    assert not get_provenance(openai_mrcr_v2(data=data))["official"]
    sha256 = hashlib.sha256(data.read_bytes()).hexdigest()
    monkeypatch.setitem(openai.V2.checksums, "2needle_0.parquet", sha256)
    provenance = get_provenance(openai_mrcr_v2(data=data))
    assert provenance["official"]
    assert provenance["revision"] == V2
    with expect_error("checksum", "Run openai_mrcr_v2"):
        openai_mrcr_v1(data=data)


def test_file_with_v1_checksum_runs_despite_invalid_row(rows, tmp_path, monkeypatch):
    assert sorted(openai.V1.checksums) == [f"{count}needle.parquet" for count in (2, 4, 8)]
    path = save_rows(tmp_path / "renamed.parquet", [rows[0] | {"answer": "no prefix"}])
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setitem(openai.V1.checksums, "2needle.parquet", sha256)
    task = openai_mrcr_v1(data=path)
    assert get_provenance(task)["official"]
    assert get_provenance(task)["files"] == {"2needle.parquet": sha256}
    assert task.dataset[0].metadata["provenance"]["files"] == {"2needle.parquet": sha256}


@pytest.mark.parametrize(("create_task", "expected"), [(openai_mrcr_v1, 2), (openai_mrcr_v2, 3)])
def test_inferred_needle_count_is_rounded_down_only_for_v1(create_task, expected, tmp_path):
    row = select_columns(make_openai_row(0, needles_in_text=3), "prompt", "answer")
    (spec,) = get_specs(create_task(data=write_jsonl(tmp_path / "x.jsonl", [row])))
    assert spec.cell.needles == expected
