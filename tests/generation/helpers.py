"""Helpers that the tests of generated data share."""

import hashlib
import json
import random
from collections import defaultdict

import pytest
import tiktoken

from inspect_mrcr import fresh_mrcr, michelangelo_mrcr
from inspect_mrcr.samples import read_task_samples
from tests.support.synthetic_data import make_passage

_RNG = random.Random(0)

# A pool that is just large enough for 4 needles in the 8k bin: 12 requests with 8 passages each.
POOL_RECORDS = [
    {"format": format, "topic": topic, "text": make_passage(_RNG, 80)}
    for format in ("poem", "email", "song")
    for topic in ("tides", "owls", "St. Ives", "jam")
    for _ in range(8)
]

parametrize_dialects = pytest.mark.parametrize("dialect", ["openai", "google", "michelangelo"])


def create_task(dialect="openai", needles=8, **arguments):
    """Return the task that generates `dialect`. Michelangelo's always has 2 needles."""
    if dialect == "michelangelo":
        return michelangelo_mrcr(**arguments)
    return fresh_mrcr(dialect=dialect, needles=needles, **arguments)


def create_specs(dialect="openai", **arguments):
    return read_task_samples(create_task(dialect, **arguments)).specs


def load_prompts_by_id(task):
    return {spec.id: spec.load() for spec in read_task_samples(task).specs}


def list_passages(prompt):
    return [text for role, text in prompt if role == "assistant"]


def group_by_conversation(specs):
    specs_by_conversation = defaultdict(list)
    for spec in specs:
        specs_by_conversation[spec.conversation].append(spec)
    return list(specs_by_conversation.values())


def count_exact_tokens(text):
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))


def count_prompt_tokens(prompt):
    return sum(count_exact_tokens(message.text) for message in prompt)


def assert_length_matches_spec(spec, prompt_tokens, tolerance=0.05):
    """Assert that the sample is in its bin and that its length is near `spec.tokens`.

    The length must be within the bin both with and without the answer.
    """
    total_tokens = prompt_tokens + count_exact_tokens(spec.answer)
    assert prompt_tokens > spec.cell.bin / 2
    assert total_tokens <= spec.cell.bin
    assert total_tokens == pytest.approx(spec.tokens, rel=tolerance)


def compute_short_hash(value):
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def encode_json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
