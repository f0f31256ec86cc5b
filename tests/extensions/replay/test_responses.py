import pytest

from inspect_mrcr.extensions.replay.responses import SavedReply, parse_response
from tests.extensions.replay.helpers import make_usage
from tests.support.file_layouts import make_chat_completion, make_responses_object


def test_parse_response_reads_usage_details_when_api_is_chat_completions():
    usage = {
        "prompt_tokens": 900,
        "completion_tokens": 50,
        "prompt_tokens_details": {"cached_tokens": 800},
        "completion_tokens_details": {"reasoning_tokens": 20},
    }
    response = make_chat_completion("x", "length", usage, reasoning_content="hm")
    expected_usage = make_usage(100, 50, cached_tokens=800, reasoning_tokens=20)
    assert parse_response(response) == SavedReply("x", "hm", "length", expected_usage)


def test_parse_response_gives_empty_text_when_content_is_null_with_finish_reason():
    response = make_chat_completion(None, "length")
    assert parse_response(response) == SavedReply("", finish_reason="length")


def test_parse_response_keeps_null_finish_reason_when_server_sent_it():
    assert parse_response(make_chat_completion("x", None)) == SavedReply("x", finish_reason="null")


def test_parse_response_divides_output_tokens_when_response_has_several_choices():
    usage = {"prompt_tokens": 900, "completion_tokens": 50}
    reply = parse_response({"choices": [{"text": "a"}, {"text": "b"}], "usage": usage})
    assert reply.rollouts == [
        SavedReply("a", usage=make_usage(900, 25)),
        SavedReply("b", usage=make_usage(900, 25)),
    ]


def test_parse_response_reads_reasoning_and_incomplete_reason_when_api_is_responses():
    response = make_responses_object(
        "x",
        "incomplete",
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}],
        incomplete_details={"reason": "max_output_tokens"},
        usage={"input_tokens": 900, "output_tokens": 50},
    )
    assert parse_response(response) == SavedReply("x", "hm", "length", make_usage(900, 50))


def test_parse_response_adds_cached_tokens_to_prompt_when_api_is_anthropic():
    response = {
        "content": [{"type": "text", "text": "x"}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 4, "cache_read_input_tokens": 896, "output_tokens": 50},
    }
    expected_usage = make_usage(4, 50, cached_tokens=896)
    assert parse_response(response) == SavedReply("x", None, "stop", expected_usage)


GEMINI_PARTS = [{"text": "Hm.", "thought": True}, {"text": "A "}, {"text": "poem", "thought": None}]


@pytest.mark.parametrize(
    "response",
    [
        {
            "candidates": [{"content": {"parts": GEMINI_PARTS}, "finish_reason": "MAX_TOKENS"}],
            "usage_metadata": {
                "prompt_token_count": 900,
                "candidates_token_count": 30,
                "thoughts_token_count": 20,
            },
        },
        {
            "candidates": [{"content": {"parts": GEMINI_PARTS}, "finishReason": "MAX_TOKENS"}],
            "usageMetadata": {
                "promptTokenCount": 900,
                "candidatesTokenCount": 30,
                "thoughtsTokenCount": 20,
            },
        },
    ],
    ids=["Python client", "REST API"],
)
def test_parse_response_counts_thoughts_as_output_when_api_is_gemini(response):
    expected = SavedReply("A poem", "Hm.", "length", make_usage(900, 50, reasoning_tokens=20))
    assert parse_response(response) == expected


def make_gemini_response(part):
    return {"candidates": [{"content": {"parts": [part]}}]}


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (make_chat_completion("x", tool_calls=[{"id": "a"}]), True),
        (make_chat_completion("x", tool_calls=[]), False),
        ({"content": [{"type": "server_tool_use"}, {"type": "text", "text": "x"}]}, True),
        (make_responses_object("x", before=[{"type": "code_interpreter_call"}]), True),
        (make_gemini_response({"executableCode": {"code": "1"}}), True),
        (make_gemini_response({"text": None, "function_call": {"name": "f"}}), True),
        (make_gemini_response({"text": "x", "function_call": None}), False),
    ],
)
def test_parse_response_detects_tool_call_in_each_api(response, expected):
    assert parse_response(response).called_tools is expected
