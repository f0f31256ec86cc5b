"""The fraction of a conversation that a solver sent, however it split or wrapped the text."""

import re
from collections.abc import Iterable, Sequence

from inspect_mrcr.tokens import iter_ngrams, split_words

# A passage is identified by three n-grams, of the greatest of these lengths that fits three times.
# They are long because generated passages share whole sentences.
_NGRAM_LENGTHS = (32, 16, 8, 4, 2, 1)

# An agent that prints part of a JSON file sees these escapes in place of the characters.
_JSON_ESCAPE = re.compile(r"\\(?:[nrt]|u([0-9a-f]{4}))")


def measure_prompt_coverage(passages: Sequence[str], prompts: Iterable[str]) -> float:
    """Return the fraction of `passages`, by length, that at least one of `prompts` contains.

    A passage counts if two of its three n-grams were sent, so that a solver which reads the
    conversation in chunks loses nothing at the chunk boundaries.
    """
    passage_ngrams = [_select_ngrams(passage) for passage in passages]
    unsent_ngrams = {*ngrams for ngrams in passage_ngrams}
    lengths = set(map(len, unsent_ngrams))
    for words in map(_split_unescaped_words, prompts):
        for length in lengths:
            unsent_ngrams.difference_update(iter_ngrams(words, length))
    sent_characters = sum(
        len(passage)
        for passage, ngrams in zip(passages, passage_ngrams, strict=True)
        if sum(ngram in unsent_ngrams for ngram in ngrams) < 2
    )
    return round(sent_characters / max(1, sum(map(len, passages))), 6)


def _split_unescaped_words(text: str) -> list[str]:
    """Split `text` into words, after decoding Unicode escapes and turning others into spaces."""
    return split_words(_JSON_ESCAPE.sub(lambda match: chr(int(match[1] or "20", 16)), text))


def _select_ngrams(passage: str) -> list[tuple[str, ...]]:
    """Return the n-grams at the start, the middle and the end of `passage`."""
    words = _split_unescaped_words(passage)
    length = next((length for length in _NGRAM_LENGTHS if 3 * length <= len(words)), 1)
    starts = (0, (len(words) - length) // 2, len(words) - length)
    return [tuple(words[start : start + length]) for start in starts] if words else []
