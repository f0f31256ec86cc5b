import json

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather

from inspect_mrcr import google_mrcr_v2, openai_mrcr_v2
from inspect_mrcr.errors import ParameterError
from tests.data.helpers import (
    GOOGLE_CSV,
    GOOGLE_ROWS,
    OPENAI_ROWS,
    PREFIX_COLUMN,
    expect_error,
    load_google_task,
    write_file,
)
from tests.support.file_layouts import (
    get_task_content,
    select_columns,
    to_nemo_gym_row,
    write_jsonl,
)
from tests.support.running import run_cli, run_eval
from tests.support.synthetic_data import get_google_file_name, make_google_rows, save_rows


def write_nemo_skills_layout(directory):
    rows = [
        {
            "messages": json.loads(row["prompt"]),
            "expected_answer": row["answer"],
            "n_tokens": 1,
            **{column: row[column] for column in row if column not in ("prompt", "answer")},
        }
        for row in OPENAI_ROWS
    ]
    return write_jsonl(directory / "all.jsonl", rows)


def write_nemo_gym_layout(directory):
    return write_jsonl(directory / "x.jsonl", map(to_nemo_gym_row, OPENAI_ROWS))


def write_capitalized_roles(directory):
    rows = [row | {"prompt": row["prompt"].replace('"user"', '"User"')} for row in OPENAI_ROWS]
    return write_jsonl(directory / "x.jsonl", rows)


def write_without_needle_count(directory):
    rows = [select_columns(row, "prompt", "answer", PREFIX_COLUMN) for row in OPENAI_ROWS]
    return write_jsonl(directory / "x.jsonl", rows)


def write_without_prefix(directory):
    rows = [select_columns(row, "prompt", "answer") for row in OPENAI_ROWS]
    return write_jsonl(directory / "x.jsonl", rows)


def write_json_array_per_bin(directory):
    directory.mkdir()
    for label, rows in {"8k": OPENAI_ROWS[:2], "16k": OPENAI_ROWS[2:]}.items():
        decoded_rows = [row | {"prompt": json.loads(row["prompt"])} for row in rows]
        (directory / f"{label}.json").write_text(json.dumps(decoded_rows, indent=1))
    (directory / "metadata.json").write_text('{"bins": ["8k", "16k"]}')
    return directory


def write_dataset_splits(directory):
    datasets.DatasetDict(train=datasets.Dataset.from_list(OPENAI_ROWS)).save_to_disk(directory)
    return directory


def write_dataset_shards(directory):
    datasets.Dataset.from_list(OPENAI_ROWS).save_to_disk(directory, num_shards=2)
    return directory


def write_datasets_cache(directory):
    source_path = save_rows(directory.with_name("source") / "train.parquet", OPENAI_ROWS)
    dataset = datasets.Dataset.from_parquet(str(source_path), cache_dir=str(directory))
    # `map` writes a `cache-*.arrow` file with truncated answers, which the task must ignore.
    dataset.map(lambda row: {"answer": row["answer"][:50]})
    assert list(directory.rglob("cache-*.arrow"))
    return directory


def write_arrow_file(directory):
    path = directory.with_suffix(".arrow")
    feather.write_feather(pa.Table.from_pylist(OPENAI_ROWS), path)
    return path


def write_csv(directory):
    return save_rows(directory / "x.csv", OPENAI_ROWS)


DATASET_CONVERTERS = {
    "Dataset": lambda dataset: dataset.with_format("pandas"),
    "DatasetDict": lambda dataset: datasets.DatasetDict(train=dataset),
    "IterableDataset": lambda dataset: dataset.to_iterable_dataset(),
}


def create_dataset(class_name):
    return DATASET_CONVERTERS[class_name](datasets.Dataset.from_list(OPENAI_ROWS))


def assert_equals_original_task(data, tmp_path):
    original_task = openai_mrcr_v2(data=save_rows(tmp_path / "original.parquet", OPENAI_ROWS))
    task = openai_mrcr_v2(data=data)
    assert sorted(sample.id[:6] for sample in task.dataset) == ["2n-8k-", "4n-8k-", "8n-16k"]
    assert get_task_content(task) == get_task_content(original_task)
    assert task.metadata == original_task.metadata


@pytest.mark.parametrize(
    "write_data",
    [
        write_nemo_skills_layout,
        write_nemo_gym_layout,
        write_capitalized_roles,
        write_without_needle_count,
        write_without_prefix,
        write_json_array_per_bin,
        write_dataset_splits,
        write_dataset_shards,
        write_datasets_cache,
        write_arrow_file,
        write_csv,
    ],
)
def test_local_files_give_original_samples_in_any_layout(write_data, tmp_path):
    path = write_data(tmp_path / "local")
    assert_equals_original_task(path, tmp_path)
    assert "3 rows checked" in (result := run_cli("audit", path)).stdout
    assert result.exit_code == 0


@pytest.mark.parametrize("class_name", DATASET_CONVERTERS)
def test_dataset_object_gives_original_samples(class_name, tmp_path):
    assert_equals_original_task(create_dataset(class_name), tmp_path)


@pytest.mark.parametrize("class_name", ["Dataset", "DatasetDict"])
def test_dataset_object_is_not_stored_in_log(class_name):
    log = run_eval(openai_mrcr_v2(data=create_dataset(class_name)), limit=1)
    assert log.status == "success"
    assert len(log.eval.model_dump_json(include={"task_args", "task_args_passed"})) < 1000
    with expect_error("eval_set", error_type=ParameterError):
        openai_mrcr_v2(**log.eval.task_args)


def test_dataset_object_is_cached_by_content():
    dataset = datasets.Dataset.from_list(OPENAI_ROWS)
    assert len(openai_mrcr_v2(data=dataset).dataset) == 3
    assert len(openai_mrcr_v2(data=dataset.select([1])).dataset) == 1


def test_list_of_rows_is_rejected():
    with expect_error("data= is a list", "Dataset.from_list", error_type=ParameterError):
        openai_mrcr_v2(data=OPENAI_ROWS)


def test_dataframe_is_rejected():
    with expect_error("data= is a DataFrame", "Dataset.from_pandas", error_type=ParameterError):
        openai_mrcr_v2(data=pd.DataFrame(OPENAI_ROWS))


def test_results_files_are_skipped_with_notice_when_directory_has_data(rows, tmp_path, capsys):
    directory = save_rows(tmp_path / "google" / get_google_file_name(2, 8192), GOOGLE_ROWS).parent
    expected_metadata = load_google_task(directory).metadata
    predictions = [row | {"prediction": "x"} for row in make_google_rows(1)]
    other_paths = [
        save_rows(directory / "results.csv", predictions),
        save_rows(directory / "scores.csv", [{"row": 1, "score": 0.5}]),
        write_jsonl(directory / "rollouts.jsonl", [to_nemo_gym_row(rows[0]) | {"response": {}}]),
        write_file(directory / "means.json", b"[0.5, 0.25]"),
        write_file(directory / "started.jsonl", b""),
    ]
    task = load_google_task(directory)
    assert len(task.dataset) == 4
    assert task.metadata == expected_metadata
    notices = capsys.readouterr().err
    assert all(f"Skipped {path}" in notices for path in other_paths)
    with expect_error("8 needles", error_type=ParameterError):
        google_mrcr_v2(data=directory)


def test_results_file_is_used_when_directory_has_no_other_data(tmp_path):
    save_rows(tmp_path / "run" / "results.csv", [row | {"prediction": "x"} for row in GOOGLE_ROWS])
    assert len(load_google_task("run").dataset) == 4


def test_results_file_with_cached_index_is_skipped_when_directory_has_data(tmp_path):
    predictions = [row | {"prediction": "x"} for row in make_google_rows(1)]
    load_google_task(save_rows(tmp_path / "run" / "results.csv", predictions))
    save_rows(tmp_path / "run" / "data.csv", GOOGLE_ROWS)
    answers = {sample.target for sample in load_google_task("run").dataset}
    assert answers == {row["answer"] for row in GOOGLE_ROWS}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("more.csv", GOOGLE_CSV.replace(b"answer,", b"anser,", 1)),
        (get_google_file_name(2, 16384), b""),
    ],
    ids=["no answers", "empty"],
)
def test_invalid_data_file_is_rejected_when_directory_also_has_valid_file(name, content, tmp_path):
    save_rows(tmp_path / "all" / "valid.csv", GOOGLE_ROWS)
    write_file(tmp_path / "all" / name, content)
    with expect_error(name):
        google_mrcr_v2(needles=2, data="all")
