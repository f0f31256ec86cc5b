"""Counting `o200k_base` tokens, the unit of OpenAI's bins, and splitting text into words."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, pairwise
from threading import Lock

lazy import tiktoken

from inspect_mrcr.errors import DataError

# A special token that separates texts, so that several can be tokenised in one call.
_SEPARATOR_TOKEN = "<|endofprompt|>"

# This lock lets only one thread try to download the vocabulary. Without it, concurrent threads
# would each wait for their own download to fail when there is no network.
_vocabulary_lock = Lock()


class TokenCounter:
    """An exact token counter. Its constructor raises `DataError` if there is no vocabulary."""

    def __init__(self) -> None:
        try:
            self._encoding = tiktoken.get_encoding("o200k_base")
        except (OSError, ValueError) as error:
            raise DataError(
                f"tiktoken could not download its o200k_base vocabulary ({type(error).__name__}). "
                "Check the connection, or set TIKTOKEN_CACHE_DIR to a directory that contains it."
            ) from error
        # The keys are 64-bit hashes so that the cache does not keep the texts in memory.
        self._counts_by_hash: dict[int, int] = {}

    def count_each(self, texts: Sequence[str]) -> list[int]:
        """Return the token count of each text, tokenising each distinct text only once."""
        new_texts = list({text for text in texts if hash(text) not in self._counts_by_hash})
        new_counts = self.count_uncached(new_texts)
        self._counts_by_hash.update(zip(map(hash, new_texts), new_counts, strict=True))
        return [self._counts_by_hash[hash(text)] for text in texts]

    def count_uncached(self, texts: Sequence[str]) -> list[int]:
        """Return the token count of each text. Names of special tokens count as ordinary text."""
        if not texts or any(_SEPARATOR_TOKEN in text for text in texts):
            return [len(self._encoding.encode_ordinary(text)) for text in texts]
        # A single call for all the texts keeps the GIL released for the whole tokenisation.
        token_ids = self._encoding.encode_to_numpy(
            _SEPARATOR_TOKEN.join(texts), allowed_special={_SEPARATOR_TOKEN}, disallowed_special=()
        )
        is_separator = token_ids == self._encoding.encode_single_token(_SEPARATOR_TOKEN)
        boundaries = [-1, *is_separator.nonzero()[0].tolist(), len(token_ids)]
        return [end - start - 1 for start, end in pairwise(boundaries)]


@cache
def _load_shared_counter() -> TokenCounter | None:
    """Return the process's one `TokenCounter`, or None if the vocabulary is not available."""
    try:
        return TokenCounter()
    except DataError:
        return None


def count_tokens(texts: Sequence[str]) -> tuple[int, bool]:
    """Return the total token count of `texts`, and whether that count is an estimate.

    It is an estimate if tiktoken's vocabulary is not available.
    """
    with _vocabulary_lock:
        counter = _load_shared_counter()
    if counter is None:
        return estimate_tokens("".join(texts)), True
    return sum(counter.count_uncached(texts)), False


def estimate_tokens(text: str) -> int:
    """Estimate the token count of English text, without the vocabulary.

    The weights are in thousandths of a token, and were fitted to OpenAI's passages and the built-in
    passages. Adding 500 rounds the result. Do not change the weights: that would change the
    conversations that each seed generates.
    """
    return (
        48 * len(text)
        + 850 * text.count(" ")
        + 1810 * (text.count(".") + text.count(","))
        + 250 * text.count("\n")
        + 500
    ) // 1000


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, without punctuation."""
    return re.findall(r"\w+", text.lower())


def iter_ngrams(words: Sequence[str], word_count: int) -> Iterator[tuple[str, ...]]:
    """Yield every sequence of `word_count` consecutive words."""
    return zip(*(islice(words, start, None) for start in range(word_count)), strict=False)
