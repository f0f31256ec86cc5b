import pytest

from inspect_mrcr import openai_mrcr_v2
from tests.data.helpers import (
    OPENAI_ROWS,
    encode_csv_with_second_row,
    expect_error,
    load_google_task,
    transform_prompts,
    write_file,
)
from tests.support.file_layouts import to_nemo_gym_row, write_jsonl


@pytest.mark.parametrize(
    ("column", "value", "expected_value"),
    [
        ("queries", repr([{"role": "user"}]), '[{"role": "user", "content"'),
        ("queries", '[{"role": "user"', "JSON"),
        ("queries", '[{"role": "user", "content": null}]', "JSON"),
        ("queries", '[{"role": "human", "content": "Hello."}]', "'human'"),
        ("answer", "", "empty"),
        pytest.param("answer", "x" * 100_001, "100,000", id="long answer"),
        ("num_relevant", 33, "'33'"),
        ("context_len", 20_000_000, "'20000000'"),
    ],
)
def test_invalid_field_is_rejected_with_row_and_column(column, value, expected_value, tmp_path):
    path = write_file(tmp_path / "x.csv", encode_csv_with_second_row(**{column: value}))
    with expect_error(f"x.csv, row 2: {column}", expected_value):
        load_google_task(path)
    assert list(tmp_path.glob("cache/*/indexes/*")) == []


def test_flattened_conversation_is_rejected(tmp_path):
    rows = transform_prompts(lambda messages: "\n".join(message["content"] for message in messages))
    with expect_error("row 1: prompt", "flattened"):
        openai_mrcr_v2(data=write_jsonl(tmp_path / "x.jsonl", rows))


def test_request_with_instructions_is_rejected(tmp_path):
    request = {"input": [], "instructions": "Be brief."}
    rows = [to_nemo_gym_row(row) | {"responses_create_params": request} for row in OPENAI_ROWS]
    with expect_error("row 1: responses_create_params", "instructions"):
        openai_mrcr_v2(data=write_jsonl(tmp_path / "x.jsonl", rows))
