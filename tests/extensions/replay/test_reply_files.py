import json
import math
import random

import pytest

from inspect_mrcr.errors import DataError
from inspect_mrcr.extensions.replay.responses import SavedReply
from tests.extensions.replay.helpers import read_reply_file
from tests.support.file_layouts import make_chat_completion, write_jsonl
from tests.support.synthetic_data import save_rows


@pytest.mark.parametrize(
    "text",
    [
        "ERROR",
        "[ERROR] Request timed out.",
        "Error code: 500 - {'error': 'down'}",
        "API Error: Connection error.",
        "Connection error.",
        "openai.RateLimitError: slow down",
        "429 RESOURCE_EXHAUSTED. {'error': {}}",
        "503 Server Error: Service Unavailable",
        "Traceback (most recent call last):\n  File",
        '{"error": {"message": "Overloaded"}}',
    ],
)
def test_error_text_is_failure_unless_it_is_inside_response(text, read_row):
    assert read_row({"response": text}).failed
    expected = SavedReply(text, finish_reason="stop")
    assert read_row({"response": make_chat_completion(text)}) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Error: there is no second poem about owls.",
        "The error in your request is that the conversation is too long.",
        "I saw Error code: 429 in the second email.",
    ],
)
def test_reply_is_kept_when_it_only_mentions_error(text, read_row):
    assert read_row({"response": text}) == SavedReply(text)


def test_error_text_is_kept_when_it_contains_prefix(specs, read_row):
    text = f"{specs[0].prefix}ValueError: 404, a poem"
    assert read_row({"reply": text}) == SavedReply(text)


@pytest.mark.parametrize("last_text", ["c\r\nd", "c\nd"])
def test_crlf_is_converted_in_every_choice_when_file_is_csv(last_text, specs, tmp_path):
    response = {"choices": [{"text": "a\r\nb"}, {"text": last_text}]}
    path = save_rows(tmp_path / "x.csv", [{"id": specs[0].id, "response": json.dumps(response)}])
    replies = read_reply_file(specs, path)
    assert [reply.text for reply in replies.by_sample[specs[0].id].rollouts] == ["a\nb", "c\nd"]
    assert replies.crlf_count == 1


def test_read_replies_normalizes_column_names_when_csv_header_has_spaces(specs, tmp_path):
    rows = [
        {"Sample ID": spec.id, "Model Response": text, "Finish Reason": "stop"}
        for spec, text in zip(specs, ["x", "nan", ""], strict=True)
    ]
    replies = read_reply_file(specs, save_rows(tmp_path / "x.csv", rows)).by_sample.values()
    assert [reply.text for reply in replies] == ["x", None, None]
    assert {reply.finish_reason for reply in replies} == {"stop"}


def test_read_replies_raises_data_error_when_rows_answer_another_task(specs, tmp_path):
    path = write_jsonl(tmp_path / "x.jsonl", [{"id": "2n-8k-0123abcd", "reply": "x"}])
    with pytest.raises(DataError, match=r"x\.jsonl, row 1: its id.*-T"):
        read_reply_file(specs, path)


@pytest.fixture
def rows_without_ids(specs):
    """A reply with its prefix for each sample, followed by one reply without a prefix."""
    rows = [{"row": index, "reply": f"Sure:\n{spec.answer}"} for index, spec in enumerate(specs)]
    return [*rows, {"row": 2, "reply": "No idea."}]


def test_read_replies_raises_data_error_when_omitting_reply_would_raise_score(
    specs, rows_without_ids, tmp_path
):
    with pytest.raises(DataError, match=r"x\.jsonl, row 4"):
        read_reply_file(specs, write_jsonl(tmp_path / "x.jsonl", rows_without_ids))


def test_read_replies_omits_reply_without_prefix_when_run_stays_unfinished(
    specs, rows_without_ids, tmp_path
):
    del rows_without_ids[2]
    replies = read_reply_file(specs, write_jsonl(tmp_path / "x.jsonl", rows_without_ids))
    assert list(replies.by_sample) == [specs[0].id, specs[1].id]


@pytest.mark.parametrize(
    ("finish_reason", "expected_texts"),
    [
        ("eos", ["first", "second"]),
        ("MAX_TOKENS", ["first", "second"]),
        ("model_context_window_exceeded", ["first", "second"]),
        ("in_progress", ["second"]),
        ("content_filter", ["second"]),
        ("sensitive", ["second"]),
    ],
)
def test_read_replies_omits_retried_row_only_when_server_ended_its_reply(
    finish_reason, expected_texts, specs, tmp_path
):
    rows = [
        {"id": specs[0].id, "reply": "first", "finish_reason": finish_reason},
        {"id": specs[0].id, "reply": "second"},
    ]
    replies = read_reply_file(specs, write_jsonl(tmp_path / "x.jsonl", rows))
    assert [reply.text for reply in replies.by_sample[specs[0].id].rollouts] == expected_texts


FAILURES = [
    {"reply": None},
    {"reply": math.nan},
    {"reply": ""},
    {"reply": "n/a", "error": "503"},
    {"reply": "n/a", "finish_reason": "OTHER"},
    {"reply": "n/a", "finish_reason": "abort."},
]


@pytest.mark.parametrize("seed", range(5))
def test_read_replies_keeps_every_reply_and_no_failure_when_rows_repeat(seed, specs, tmp_path):
    rng = random.Random(seed)
    reply_rows = [{"id": spec.id, "reply": f"text {rng.random()}"} for spec in specs * 2]
    rows = [{"id": spec.id, **rng.choice(FAILURES)} for spec in specs * 3] + reply_rows
    rng.shuffle(rows)
    replies = read_reply_file(specs, write_jsonl(tmp_path / "x.jsonl", rows))
    for spec in specs:
        expected = [row["reply"] for row in rows if row["id"] == spec.id and row in reply_rows]
        assert [reply.text for reply in replies.by_sample[spec.id].rollouts] == expected
    # Each of the 3 samples has 5 rows, of which 4 follow an earlier row of that sample.
    assert replies.row_count == 15
    assert replies.repeat_count == 12
