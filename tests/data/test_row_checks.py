import json
import re

import pytest

from inspect_mrcr import openai_mrcr_v1, openai_mrcr_v2
from tests.data.helpers import (
    GOOGLE_CSV,
    GOOGLE_ROWS,
    OPENAI_ROWS,
    PREFIX_COLUMN,
    encode_csv_with_second_row,
    expect_error,
    get_specs,
    load_google_task,
    publish_openai_v2,
    transform_prompts,
    write_file,
)
from tests.support.file_layouts import select_columns, write_jsonl
from tests.support.paths import CASES_DIRECTORY
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import get_scores, run_eval
from tests.support.synthetic_data import save_rows


def reword_question(messages):
    question = messages[-1]["content"].replace("Prepend", "Append")
    return [*messages[:-1], {"role": "user", "content": question}]


def transform_answers(transform):
    return [row | {"answer": transform(row["answer"])} for row in OPENAI_ROWS]


SECOND_QUERY = GOOGLE_ROWS[1]["queries"]
FIRST_PREFIX = OPENAI_ROWS[0][PREFIX_COLUMN]

# Each case's data, and the values that its error message must report.
MODIFIED_GOOGLE_FILES = {
    "CRLF": (GOOGLE_CSV.replace(b"\n", b"\r\n"), ["row 1", "CRLF"]),
    "truncated prompt": (
        encode_csv_with_second_row(queries=SECOND_QUERY[:20_000]),
        ["row 2", repr(SECOND_QUERY[:20_000][-60:])],
    ),
    "text after question": (
        encode_csv_with_second_row(queries=f"{SECOND_QUERY} Hello"),
        ["row 2", "Assistant: Hello"],
    ),
    "space after question": (
        encode_csv_with_second_row(queries=f" {SECOND_QUERY} "),
        ["row 2", "trailing space"],
    ),
    "space before answer": (
        encode_csv_with_second_row(answer=f" {GOOGLE_ROWS[1]['answer']}"),
        ["row 2", f"' {GOOGLE_ROWS[1]['answer'][:12]}"],
    ),
    "answer of another question": (
        encode_csv_with_second_row(answer=GOOGLE_ROWS[2]["answer"]),
        ["row 2", GOOGLE_ROWS[2]["answer"][:12], GOOGLE_ROWS[1]["answer"][:12]],
    ),
}
MODIFIED_OPENAI_ROWS = {
    "truncated prompt": (
        transform_prompts(lambda messages: messages[:-2]),
        ["row 1", "'write a "],
    ),
    "reworded question": (transform_prompts(reword_question), ["row 1", "reworded"]),
    "space before prefix": (
        [row | {PREFIX_COLUMN: f" {row[PREFIX_COLUMN]}"} for row in OPENAI_ROWS],
        ["row 1", f"its prefix ' {FIRST_PREFIX}'"],
    ),
    "space before prefix and answer": (
        [
            row | {PREFIX_COLUMN: f" {row[PREFIX_COLUMN]}", "answer": f" {row['answer']}"}
            for row in OPENAI_ROWS
        ],
        ["row 1", f"' {FIRST_PREFIX}'", f"'Prepend {FIRST_PREFIX}"],
    ),
    "stripped answer": (transform_answers(str.strip), ["row 1", "whitespace"]),
    "CRLF in answer": (
        transform_answers(lambda answer: answer.replace("\n", "\r\n")),
        ["row 1", "whitespace"],
    ),
    "answer with ellipsis": (
        [*OPENAI_ROWS[:2], transform_answers(lambda answer: answer[:97] + "...")[2]],
        ["row 3", "100 characters"],
    ),
    "wrongly decoded answers": (
        transform_answers(lambda answer: answer.encode().decode("latin-1")),
        ["3 rows", "row 1"],
    ),
}


@pytest.mark.parametrize("case", MODIFIED_GOOGLE_FILES)
def test_modified_google_file_is_rejected_with_row_and_cause(case, tmp_path):
    content, expected_values = MODIFIED_GOOGLE_FILES[case]
    with expect_error("x.csv", *expected_values):
        load_google_task(write_file(tmp_path / "x.csv", content))
    assert list(tmp_path.glob("cache/*/indexes/*")) == []


@pytest.mark.parametrize("case", MODIFIED_OPENAI_ROWS)
def test_modified_openai_rows_are_rejected_with_row_and_cause(case, tmp_path):
    rows, expected_values = MODIFIED_OPENAI_ROWS[case]
    with expect_error("x.jsonl", *expected_values):
        openai_mrcr_v2(data=write_jsonl(tmp_path / "x.jsonl", rows))


def test_answer_is_rejected_when_truncated_to_255_characters():
    with expect_error("row 1", "255 characters"):
        openai_mrcr_v2(data=CASES_DIRECTORY / "files" / "data_answer_cut_short.jsonl")


def test_unparsed_question_is_accepted_in_minority_of_rows(tmp_path):
    rows = [transform_prompts(reword_question)[0], *OPENAI_ROWS[1:]]
    task = openai_mrcr_v2(data=write_jsonl(tmp_path / "x.jsonl", rows))
    # An unparsed question has the ordinal 0. The other two rows keep their ordinals.
    assert [spec.ordinal for spec in get_specs(task)] == [0, 3, 8]


def test_unparsed_question_is_rejected_without_needle_count(tmp_path):
    rows = [transform_prompts(reword_question)[0], *OPENAI_ROWS[1:]]
    minimal_rows = [select_columns(row, "prompt", "answer") for row in rows]
    with expect_error("row 1", "n_needles"):
        openai_mrcr_v2(data=write_jsonl(tmp_path / "x.jsonl", minimal_rows))


def test_unparsed_question_is_graded_when_downloaded(file_server, rows, capsys):
    messages = json.loads(rows[0]["prompt"])
    messages[-1]["content"] = "Say the first of those poems again"
    publish_openai_v2(file_server, [rows[0] | {"prompt": json.dumps(messages)}, *rows[1:]])
    task = openai_mrcr_v2(needles=2)
    assert "2needle_0.parquet has 1 row whose question" in capsys.readouterr().err
    (spec,) = [spec for spec in get_specs(task) if spec.ordinal == 0]
    assert spec.load() == [(message["role"], message["content"]) for message in messages]
    with ScriptedServer(lambda call: Reply(rows[0]["answer"])).serve() as server:
        log = run_eval(task, **server.get_eval_options())
    assert log.status == "success"
    assert get_scores(log)[spec.id].value["match_ratio"] == 1


def test_wrong_answer_is_accepted_with_notice_in_minority_of_rows(tmp_path, capsys):
    rows = [OPENAI_ROWS[0] | {"answer": f"{FIRST_PREFIX}Another text."}, *OPENAI_ROWS[1:]]
    assert len(openai_mrcr_v1(data=write_jsonl(tmp_path / "x.jsonl", rows)).dataset) == 3
    assert "x.jsonl has 1 row whose answer" in capsys.readouterr().err


def test_answer_is_not_reported_as_truncated_when_next_request_is_unparsed(tmp_path):
    request_pattern = re.compile(r"Write a blog post about (\w+) in informal style")
    rows = [
        row | {"queries": request_pattern.sub(r"Tell me of \1", row["queries"])}
        for row in GOOGLE_ROWS
    ]
    assert len(load_google_task(save_rows(tmp_path / "x.csv", rows)).dataset) == 4
