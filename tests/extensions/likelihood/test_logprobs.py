import math
import random

import pytest
from inspect_ai.model import Logprob

from inspect_mrcr.extensions.likelihood.logprobs import (
    compute_choice_probability,
    find_passage_tokens,
    get_distinguishing_text,
)


def make_tokens(*texts):
    """Return tokens with log-probabilities -1, -2, -4 and so on, so that every sum is distinct."""
    return [Logprob(token=text, logprob=-float(2**index)) for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("texts", "passage", "first_index"),
    [
        (["KEY", ":", " K", "EY", "The", " sea"], "The sea", 4),
        ([" K", "EYThe", " sea"], "The sea", 1),
        (["KEY", "�", "", " up"], "🌊 up", 1),
        (["▁KEY", "<0xF0>", "<0x9F>", "▁up"], "🌊 up", 1),
        (["KEY", "bytes:\\xf0\\x9f", "bytes:\\x8c\\x8a", "\n"], "🌊\n", 1),
    ],
)
def test_find_passage_tokens_returns_passage_for_each_token_notation(texts, passage, first_index):
    tokens = make_tokens(*texts)
    logprobs = [token.logprob for token in find_passage_tokens(tokens, "KEY", passage)]
    assert logprobs == [token.logprob for token in tokens[first_index:]]


@pytest.mark.parametrize(
    ("prefix", "texts", "passage"),
    [
        ("KEY", ["KEY", "The", " KEY", " turns"], "The KEY turns"),
        ("aa", ["aa", "a", " cat"], "a cat"),
        ("KéY", ["KéY", "The", " sea"], "The sea"),
    ],
    ids=["prefix in passage", "passage continues prefix", "non-ASCII prefix"],
)
def test_find_passage_tokens_returns_passage_when_prefix_repeats_or_is_not_ascii(
    prefix, texts, passage
):
    tokens = make_tokens(*texts)
    assert find_passage_tokens(tokens, prefix, passage) == tokens[1:]


@pytest.mark.parametrize("texts", [[" the"], ["KEY", "The"], ["KEY", "The", " sea", " is"]])
def test_find_passage_tokens_returns_none_when_tokens_do_not_end_in_passage(texts):
    assert find_passage_tokens(make_tokens(*texts), "KEY", "The sea") is None


@pytest.mark.parametrize(
    ("alternatives", "opening_token_count"),
    [(["Hi"], 1), (["Hi", "Dear Al"], 2), (["Dear Ann, how"], 4)],
)
def test_choice_includes_tokens_up_to_first_distinguishing_one(alternatives, opening_token_count):
    tokens_by_needle = {
        "Dear Ann, hello": make_tokens("Dear", " Ann", ",", " hello"),
        **{text: [Logprob(token=text, logprob=-2.0)] for text in alternatives},
    }
    # The first n log-probabilities from `make_tokens` sum to 1 - 2**n.
    target_probability = math.exp(1 - 2**opening_token_count)
    expected = target_probability / (target_probability + len(alternatives) * math.exp(-2))
    choice = compute_choice_probability("Dear Ann, hello", tokens_by_needle)
    assert choice == pytest.approx(expected)


def test_choice_includes_every_byte_when_distinguishing_character_is_multibyte():
    tokens_by_needle = {
        "Hi 🌊 there": make_tokens("Hi", " �", "�", " there"),
        "Hi 🌙 there": [Logprob(token="Hi 🌙", logprob=-7)],
    }
    # The first needle's opening has 3 tokens, whose log-probabilities also sum to -7.
    assert compute_choice_probability("Hi 🌊 there", tokens_by_needle) == pytest.approx(0.5)


def test_choice_sums_to_one_when_probabilities_would_underflow():
    rng = random.Random(0)
    for needle_count in range(1, 9):
        tokenized_needles = [rng.choices(["a", " b", " c"], k=5) for _ in range(needle_count)]
        tokens_by_needle = {
            "".join(texts): [Logprob(token=text, logprob=-800 - rng.random()) for text in texts]
            for texts in tokenized_needles
        }
        choices = [compute_choice_probability(text, tokens_by_needle) for text in tokens_by_needle]
        assert sum(choices) == pytest.approx(1)


def test_distinguishing_text_ends_soon_after_opening_when_opening_is_ascii():
    needle = "Dear Al, " + "hello " * 50
    text = get_distinguishing_text(needle, [needle, "Dear Ann"])
    assert needle.startswith(text)
    assert len("Dear Al,") < len(text) < 40


def test_distinguishing_text_is_whole_needle_when_opening_is_not_ascii():
    needle = "你好" * 50
    assert get_distinguishing_text(needle, [needle, "你们"]) == needle
