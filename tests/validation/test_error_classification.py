"""Classification of error messages that tests/cases/server_errors.jsonl does not contain.

`test_calls.py` covers that file. The `Cause` type explains each cause.
"""

import pytest

from inspect_mrcr.validation.error_classification import classify_rejection, mentions_prompt

CASES = [
    ("too_long", 400, "The decoder prompt (length 9100) is longer than the maximum model length"),
    ("too_long", 400, "Prompt contains 40213 tokens, too large for model with 32768 maximum "
     "context length"),
    ("too_long", 400, "This model's maximum prompt length is 131072 but the request contains "
     "140000 tokens."),
    ("too_long", 400, "too many tokens: total number of tokens in the prompt cannot exceed 4081"),
    ("too_long", 400, "max_tokens must be at least 1, got -5120."),
    ("too_long", 400, "Invalid 'input[0].content': string too long."),
    ("too_long", 400, "Your conversation does not fit in the context window."),
    ("too_long", 400, "输入内容超过模型的最大长度"),
    ("too_long", 413, "Input is over the limit of 8192 tokens."),
    ("too_long", 422, "`inputs` must have less than 4096 tokens. Given: 9000"),
    ("too_long", 500, "ContextWindowExceededError: the prompt is too long"),
    ("output_limit", 400, "max_tokens: 200000 > 64000, which is the maximum for this model"),
    ("output_limit", 400, "Range of max_tokens should be [1, 8192]"),
    ("output_limit", 400, "Requested token count exceeds the model's maximum context length of "
     "8,192 tokens. You requested a total of 9,000 tokens: 5,000 tokens from the input messages "
     "and 4,000 tokens for the completion."),
    ("output_limit", 422, "`inputs` tokens + `max_new_tokens` must be <= 8192. Given: 7000 "
     "`inputs` tokens and 2048 `max_new_tokens`"),
    ("gateway", 413, "No."),
    ("gateway", 413, '{"message": "Request size limit exceeded"}'),
    ("gateway", 400, "http: request body too large"),
    ("rate_ceiling", 413, "Request too large on tokens per minute (TPM): Limit 6000, Requested "
     "9000"),
    ("shared_cache", 500, "failed to find free space in the KV cache"),
    ("roles", 500, "Conversation roles must alternate user/assistant/user/assistant/..."),
    ("roles", 400, "This model does not support successive user or assistant messages"),
    ("account", 401, "No."),
    ("account", 400, "API key not valid. Please pass a valid API key."),
    ("account", 429, "You exceeded your current quota. insufficient_quota"),
    ("rate_limit", 429, "Rate limit reached on tokens per min: Limit 30000, Used 29000, Requested "
     "5000"),
    ("rate_limit", 429, "Too many tokens, please wait before trying again."),
    ("rate_limit", 429, "You exceeded your current quota, please check your plan and billing."),
    ("unknown", 500, "context deadline exceeded"),
    ("unknown", 500, "input (5000 tokens) is too large to process. increase the physical batch "
     "size"),
    ("unknown", 403, "Your daily token limit is exceeded."),
    ("unknown", 503, "Too many tokens, please wait before trying again."),
    ("unknown", 502, "The prompt is too long."),
    ("filter", 400, "Output blocked by content filtering policy"),
    ("unknown", 504, "The request took too long."),
    ("unknown", 422, "Input validation error: `temperature` must be less than 2"),
    ("unknown", 400, "Unsupported parameter: 'max_tokens' is not supported with this model."),
]  # fmt: skip


@pytest.mark.parametrize(("cause", "status", "message"), CASES)
def test_classify_rejection_returns_cause_for_status_and_message(cause, status, message):
    assert classify_rejection(status, message) == cause


@pytest.mark.parametrize(("prompt_tokens", "cause"), [(3500, "output_limit"), (9000, "too_long")])
@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 4096 tokens. However, you requested 1024 output "
        "tokens and your prompt contains at least 3073 input tokens.",
        "The prompt plus max_tokens exceeds the context window of 4096.",
        "Your request exceeded model token limit: 4096 (requested: {total})",
    ],
)
def test_classify_rejection_infers_prompt_length_when_message_omits_it(
    message, prompt_tokens, cause
):
    message = message.format(total=prompt_tokens + 1024)
    assert classify_rejection(400, message, prompt_tokens, max_tokens=1024) == cause


def test_mentions_prompt_is_true_only_when_message_names_prompt():
    assert mentions_prompt("The prompt has too many tokens.")
    assert not mentions_prompt("Too many tokens.")
