import random

import tiktoken

from inspect_mrcr.tokens import TokenCounter, iter_ngrams, split_words


def test_token_counter_matches_tiktoken_when_text_contains_special_tokens():
    encode, rng = tiktoken.get_encoding("o200k_base").encode_ordinary, random.Random(0)
    fragments = ["word", " ", "\n", "'s", "🌊", "123", "<|endoftext|>", "<|endof", "prompt|>", "<"]
    counter = TokenCounter()
    for _ in range(300):
        texts = [
            "".join(rng.choices(fragments, k=rng.randint(0, 6))) for _ in range(rng.randint(0, 5))
        ]
        assert counter.count_each(texts) == [len(encode(text)) for text in texts]


def test_split_words_removes_case_and_punctuation():
    assert split_words("The sea,\nthe SEA!") == ["the", "sea", "the", "sea"]


def test_iter_ngrams_yields_only_complete_ngrams():
    assert list(iter_ngrams(["a", "b", "c"], 2)) == [("a", "b"), ("b", "c")]
    assert list(iter_ngrams(["a"], 2)) == []
