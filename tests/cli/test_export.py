import ast
import csv
import json
import random
import re

import pyarrow.parquet as pq
import pytest
from inspect_ai import task_with

from inspect_mrcr import (
    audit,
    conversations,
    export,
    fresh_mrcr,
    google_mrcr_v2,
    michelangelo_mrcr,
    openai_mrcr_v2,
    plan,
)
from inspect_mrcr.data.tables import read_records
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.samples import SampleSpec, read_task_samples
from tests.support.file_layouts import get_task_content, read_jsonl, select_columns, write_jsonl
from tests.support.running import get_metrics, run_cli, run_eval
from tests.support.synthetic_data import (
    get_google_file_name,
    get_row_messages,
    make_google_rows,
    make_openai_row,
    make_passage,
    save_rows,
)

SELECTION = {"bins": "4k-16k", "per_cell": 4}
GENERATOR_COLUMN = "inspect_mrcr_generator"


def get_revision_kind(task):
    """Return the first word of a local dataset's revision, which is "generated" or "local"."""
    return task.metadata["mrcr"]["revision"].partition("-")[0]


def load_sorted_samples(task):
    specs = read_task_samples(task).specs
    return sorted((spec.answer, spec.cell, spec.ordinal, spec.load()) for spec in specs)


@pytest.mark.parametrize(
    ("generating_task", "parameters", "reading_task", "file_name"),
    [
        (fresh_mrcr, {}, openai_mrcr_v2, "x.parquet"),
        (fresh_mrcr, {"dialect": "google"}, google_mrcr_v2, "x.csv"),
        (michelangelo_mrcr, {}, google_mrcr_v2, "x.csv"),
    ],
)
def test_generate_is_deterministic_and_round_trips_in_publisher_layout(
    generating_task, parameters, reading_task, file_name, tmp_path
):
    flags = [f"-T{name}={value}" for name, value in (parameters | SELECTION).items()]
    for output_name in (file_name, f"2{file_name}"):
        assert (
            run_cli("generate", generating_task.__name__, *flags, "-o", output_name).exit_code == 0
        )
    assert (tmp_path / file_name).read_bytes() == (tmp_path / f"2{file_name}").read_bytes()

    task = reading_task(needles=None, data=file_name)
    original_task = generating_task(**parameters, **SELECTION)
    assert load_sorted_samples(task) == load_sorted_samples(original_task)
    assert not task.metadata["mrcr"]["official"]
    assert get_revision_kind(task) == "generated"
    assert get_metrics(run_eval(task))["mean"] == 1


def test_generate_writes_openai_columns_when_output_is_parquet(tmp_path):
    run_cli("generate", "-Tbins=8k", "-Tper_cell=4", "-o", "x.parquet")
    rows = pq.read_table(tmp_path / "x.parquet").to_pylist()
    assert len(rows) == 4
    for row in rows:
        assert list(row) == [*make_openai_row(0), GENERATOR_COLUMN]
        texts = [message["content"] for message in json.loads(row["prompt"])]
        target_needle = texts[row["desired_msg_index"] + 1]
        assert row["answer"] == row["random_string_to_prepend"] + target_needle
        assert row["total_messages"] == len(texts)
        assert row["n_chars"] == len("".join(texts))


def test_generate_writes_google_columns_when_output_is_csv(tmp_path):
    run_cli("generate", "-Tbins=8k", "-Tper_cell=4", "-Tdialect=google", "-o", "x.csv")
    with (tmp_path / "x.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 4
    for row in rows:
        assert list(row) == [*next(make_google_rows(0)), GENERATOR_COLUMN]
        assert row["queries"].endswith(row["view_ops"])
        turns = row["queries"].partition("EXAMPLE 3")[2].split("User: ")[1:]
        needles = [turns[index] for index in ast.literal_eval(row["index_positions_of_seeds"])]
        assert len({needle.partition("\n")[0] for needle in needles}) == 1
        # The answer is a prefix of 12 characters, followed by the needle.
        assert any(needle.endswith(f" {row['answer'][12:]}\n\n") for needle in needles)


def test_export_writes_every_row_when_parquet_has_several_row_groups():
    task = fresh_mrcr(needles=2, bins="2k", per_cell=3)
    export(task, "x.parquet")
    assert pq.ParquetFile("x.parquet").num_row_groups == 3
    answers = pq.read_table("x.parquet")["answer"].to_pylist()
    assert answers == [sample.target for sample in task.dataset]


def test_generate_replaces_existing_file_only_with_overwrite_flag(tmp_path):
    path = tmp_path / "x.parquet"
    path.write_text("existing")
    command = ["generate", "-Tbins=8k", "-Tper_cell=1", "-o", path]
    assert run_cli(*command).exit_code == 2
    assert path.read_text() == "existing"
    assert run_cli(*command, "--overwrite").exit_code == 0
    assert pq.read_table(path).num_rows == 1


def test_generate_keeps_ids_and_prompts_when_openai_data_is_json_lines(rows, data, tmp_path):
    assert run_cli("generate", "openai_mrcr_v2", f"-Tdata={data}", "-o", "x.jsonl").exit_code == 0
    lines, task = read_jsonl(tmp_path / "x.jsonl"), openai_mrcr_v2(data=data)
    assert [line["id"] for line in lines] == [sample.id for sample in task.dataset]
    expected_messages = {row["answer"]: json.loads(row["prompt"]) for row in rows}
    assert {line["answer"]: line["messages"] for line in lines} == expected_messages
    assert {line["needles"] for line in lines} == {2}
    assert {line["bin"] for line in lines} == {"8k"}
    assert [sample._asdict() for sample in conversations(task)] == lines
    assert get_task_content(openai_mrcr_v2(data="x.jsonl")) == get_task_content(task)


def test_generate_keeps_ids_when_google_rows_exceed_bin_upper_bound(tmp_path):
    rows = [{**row, "context_len": 16400} for row in make_google_rows(0)]
    path = save_rows(tmp_path / get_google_file_name(2, 16384), rows)
    run_cli("generate", path, "-o", "x.jsonl")
    ids = [sample.id for sample in google_mrcr_v2(needles=2, data="x.jsonl").dataset]
    assert ids == [sample.id for sample in google_mrcr_v2(needles=2, data=path).dataset]
    assert [sample_id[:6] for sample_id in ids] == ["2n-16k"] * 4


def test_generate_writes_requests_without_answers_when_batch_model_is_set(rows, data, tmp_path):
    run_cli("generate", data, "-o", "x.jsonl", "--batch-model", "gpt-x")
    ids_by_answer = {sample.target: sample.id for sample in openai_mrcr_v2(data=data).dataset}
    expected = [
        {
            "custom_id": ids_by_answer[row["answer"]],
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {
                "model": "gpt-x",
                "messages": [
                    {"role": role, "content": text} for role, text in get_row_messages(row)
                ],
            },
        }
        for row in rows
    ]
    assert sorted(read_jsonl(tmp_path / "x.jsonl"), key=str) == sorted(expected, key=str)


def test_generate_joins_opening_user_turns_when_join_turns_is_set(rows, tmp_path):
    data = save_rows(tmp_path / "x.parquet", rows[:1])
    run_cli("generate", data, "-o", "x.jsonl", "--batch-model=m", "--join-turns")
    (line,) = read_jsonl(tmp_path / "x.jsonl")
    preamble, request, *later_messages = json.loads(rows[0]["prompt"])
    joined_message = {"role": "user", "content": f"{preamble['content']}\n{request['content']}"}
    assert line["body"]["messages"] == [joined_message, *later_messages]


@pytest.mark.parametrize(
    ("flags", "expected_texts"),
    [
        (["-o", "x.parquet"], ["x.parquet", "must be .jsonl."]),
        (["-o", "x.jsonl", "--join-turns"], ["--join-turns", "--batch-model"]),
        (["-o", "x.csv", "--batch-model=m"], ["x.csv", "must be .jsonl."]),
    ],
)
def test_generate_exits_2_when_format_is_not_valid_for_task(flags, expected_texts, data):
    result = run_cli("generate", data, *flags)
    assert result.exit_code == 2
    for text in expected_texts:
        assert text in result.stderr


def test_export_raises_for_batch_file_but_writes_prompts_when_delivery_is_file(tmp_path):
    task = fresh_mrcr(needles=2, bins="2k", per_cell=1, delivery="file")
    with pytest.raises(ParameterError, match="delivery=file"):
        export(task, "batch.jsonl", batch_model="m")
    export(task, "prompts.jsonl")
    assert len(read_jsonl(tmp_path / "prompts.jsonl")) == 1


def test_export_and_conversations_raise_parameter_error_when_mode_is_not_chat():
    task = fresh_mrcr(needles=2, bins="8k", per_cell=1, mode="complete")
    with pytest.raises(ParameterError, match="mode=complete"):
        conversations(task)
    with pytest.raises(ParameterError, match="mode=complete"):
        export(task, "x.parquet")


def test_conversations_loads_on_demand_and_omits_samples_above_context_window(monkeypatch):
    task = fresh_mrcr(**SELECTION, context_window="8k")
    loaded_ids = []
    monkeypatch.setattr(SampleSpec, "load", lambda spec: loaded_ids.append(spec.id) or [])
    samples = conversations(task)
    first_sample = next(samples)
    assert loaded_ids == [first_sample.id]
    assert [sample.bin for sample in (first_sample, *samples)] == ["8k"] * 4


def test_commands_use_filtered_dataset_when_task_with_replaces_it(tmp_path):
    task = fresh_mrcr(needles=2, bins="2k", per_cell=6)
    task = task_with(task, dataset=task.dataset[1:3])
    export(task, tmp_path / "x.jsonl")
    export(task, tmp_path / "x.parquet")
    assert len(read_jsonl(tmp_path / "x.jsonl")) == 2
    assert pq.read_table(tmp_path / "x.parquet").num_rows == 2
    assert plan(task).total.samples == 2
    assert audit(task).rows == 2


def write_pool_file(path):
    rng = random.Random(0)
    lines = [
        {"format": format_name, "topic": topic, "style": "plain", "text": make_passage(rng, 80)}
        for format_name in ("poem", "email", "song")
        for topic in ("tides", "owls", "St. Ives", "jam")
        for _ in range(8)
    ]
    write_jsonl(path, lines)


@pytest.mark.parametrize(
    ("pool", "dialect", "file_name", "removed_columns", "expected"),
    [
        ("pool.jsonl", "google", "x.jsonl", ["id"], "generated"),
        ("pool.jsonl", "google", "x.jsonl", [GENERATOR_COLUMN], "generated"),
        ("pool.jsonl", "google", "x.csv", [GENERATOR_COLUMN], "generated"),
        ("pool.jsonl", "openai", "x.parquet", [GENERATOR_COLUMN], "generated"),
        ("builtin", "google", "x.jsonl", [GENERATOR_COLUMN, "id"], "generated"),
        ("pool.jsonl", "google", "x.jsonl", [GENERATOR_COLUMN, "id"], "local"),
    ],
)
def test_export_is_detected_as_generated_when_any_marker_remains(
    pool, dialect, file_name, removed_columns, expected, tmp_path
):
    # The markers of generated data are the generator's column, the sample id, an estimated
    # `answer_token_count`, the generator's few-shot examples, and the built-in pool's topics.
    write_pool_file(tmp_path / "pool.jsonl")
    export(fresh_mrcr(needles=2, bins="8k", per_cell=2, pool=pool, dialect=dialect), file_name)
    rows = read_records(tmp_path / file_name, (), keep_other_columns=True)
    reduced_rows = [select_columns(row, *row.keys() - removed_columns) for row in rows]
    write_jsonl(tmp_path / "y.jsonl", reduced_rows)
    reading_task = google_mrcr_v2 if dialect == "google" else openai_mrcr_v2
    assert get_revision_kind(reading_task(needles=2, data="y.jsonl")) == expected


def test_export_is_detected_as_generated_when_file_has_publisher_name():
    export(fresh_mrcr(needles=2, bins="8k", per_cell=1), "2needle_0.parquet")
    assert get_revision_kind(openai_mrcr_v2(data="2needle_0.parquet")) == "generated"


def test_export_is_not_detected_as_generated_when_published_row_has_builtin_topic(rows, tmp_path):
    prompt = re.sub(r"about \w+", "about horses", rows[0]["prompt"])
    path = save_rows(tmp_path / "x.parquet", [{**rows[0], "prompt": prompt}, *rows[1:]])
    task = openai_mrcr_v2(data=path)
    export(task, "x.jsonl")
    assert get_revision_kind(task) == "local"
    assert get_revision_kind(openai_mrcr_v2(data="x.jsonl")) == "local"


@pytest.mark.parametrize(
    ("dialect", "suffix", "prompt_column", "index_column"),
    [
        ("openai", ".parquet", "prompt", "desired_msg_index"),
        ("google", ".csv", "queries", "index_positions_of_seeds"),
    ],
)
def test_export_changes_question_but_not_needles_when_task_has_hops(
    dialect, suffix, prompt_column, index_column, tmp_path
):
    def export_row(hops):
        path = tmp_path / f"{hops}{suffix}"
        export(fresh_mrcr(needles=8, bins="128k", per_cell=1, dialect=dialect, hops=hops), path)
        (row,) = read_records(path, (), keep_other_columns=True)
        return row

    direct_row, hops_row = export_row(hops=1), export_row(hops=2)
    assert hops_row[index_column] == direct_row[index_column]
    assert hops_row["answer"] == direct_row["answer"]
    assert "Then, for N = " in hops_row[prompt_column]
