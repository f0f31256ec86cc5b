"""Finds a passage's tokens among a prompt's log-probabilities, and compares needles' probabilities.

In likelihood mode, the text that is sent ends in the expected answer. The answer is the `prefix`,
a random string that the question tells the model to start with, followed by the `passage`.

A token may hold only some bytes of a multi-byte character. Servers write such a token in different
ways, and some as an empty string. So this module ignores non-ASCII text when it compares texts or
counts offsets.

The needles are the passages that reply to the request which the question names. A needle's
`opening` is its shortest leading text that no other needle starts with. Among "Dear Ann, hello"
and "Dear Al, hello", the openings are "Dear An" and "Dear Al".
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

from inspect_ai.model import Logprob
lazy from scipy.special import softmax

# Matches a token of raw bytes, written as `<0xF0>` or `bytes:\xf0`, or a non-ASCII character.
_NON_ASCII = re.compile(r"<0x[0-9A-F]{2}>|^bytes:.*|[^\x00-\x7f]")

# An upper bound on the number of characters in one token of prose.
_MAX_TOKEN_CHARACTERS = 24


def extract_ascii(text: str) -> str:
    """Return the ASCII characters of a text or a token."""
    # SentencePiece tokenizers write a space as U+2581, so that character is converted back.
    return _NON_ASCII.sub("", text.replace("▁", " "))


def find_passage_tokens(tokens: list[Logprob], prefix: str, passage: str) -> list[Logprob] | None:
    """Return the tokens of `passage`, or None if `tokens` do not end in `prefix` and `passage`.

    A token that spans the end of the prefix and the start of the passage belongs to the passage,
    because it contains some of the passage's bytes. The last character of `prefix` must be ASCII,
    because that character marks where the passage starts.
    """
    token_texts = [extract_ascii(entry.token) for entry in tokens]
    prefix_end = _find_prefix_end("".join(token_texts), prefix, passage)
    if prefix_end is None:
        return None
    token_ends = list(accumulate(map(len, token_texts)))
    last_prefix_index = bisect_left(token_ends, prefix_end)
    passage_tokens = tokens[last_prefix_index + 1 :]
    if overlap_length := token_ends[last_prefix_index] - prefix_end:
        overlap_text = token_texts[last_prefix_index][-overlap_length:]
        return [
            Logprob(token=overlap_text, logprob=tokens[last_prefix_index].logprob),
            *passage_tokens,
        ]
    return passage_tokens


def _find_prefix_end(ascii_text: str, prefix: str, passage: str) -> int | None:
    """Return the end offset of the `prefix` in `ascii_text` that only `passage` follows, if any.

    The prefix may also occur in the question or inside the passage, so each occurrence is tested.
    Whitespace in the passage is ignored, because decoding single tokens does not always keep it.
    """
    expected_suffix = "".join(extract_ascii(passage).split())
    for match in re.finditer(f"(?<={re.escape(extract_ascii(prefix))})", ascii_text):
        if "".join(ascii_text[match.end() :].split()) == expected_suffix:
            return match.end()
    return None


def compute_choice_probability(
    passage: str, tokens_by_needle: Mapping[str, Sequence[Logprob]]
) -> float:
    """Return the probability of the opening of `passage`, divided by the sum for all the needles.

    Args:
        passage: The text of the target needle, which is a key of `tokens_by_needle`.
        tokens_by_needle: The tokens that cover at least each needle's opening, by needle text.
    """
    logprobs = [
        _sum_opening_logprobs(tokens, _find_opening(needle, tokens_by_needle))
        for needle, tokens in tokens_by_needle.items()
    ]
    return float(softmax(logprobs)[list(tokens_by_needle).index(passage)])


def get_distinguishing_text(needle: str, needles: Collection[str]) -> str:
    """Return the leading part of `needle` that must be sent to measure the opening's probability.

    The part extends past the opening, so that the opening has the same tokens as in the whole
    needle. If the opening is not ASCII, the whole needle is returned.
    """
    opening = _find_opening(needle, needles)
    return needle[: len(opening) + _MAX_TOKEN_CHARACTERS] if opening.isascii() else needle


def _find_opening(needle: str, needles: Collection[str]) -> str:
    """Return the opening of `needle` among `needles`, or the whole needle if none is unique."""
    for end in range(1, len(needle)):
        if all(other == needle or other[:end] != needle[:end] for other in needles):
            return needle[:end]
    return needle


def _sum_opening_logprobs(tokens: Sequence[Logprob], opening: str) -> float:
    """Return the total log-probability of the leading `tokens` that cover `opening`."""
    remaining_characters = len(extract_ascii(opening))
    logprob = 0.0
    for entry in tokens:
        ascii_text = extract_ascii(entry.token)
        # Non-ASCII characters are not counted. So if `opening` ends in such a character, the sum
        # continues until the next token that is all ASCII, to include that character's tokens.
        if remaining_characters <= 0 and (
            opening[-1:].isascii() or ascii_text == entry.token != ""
        ):
            break
        remaining_characters -= len(ascii_text)
        logprob += entry.logprob
    return logprob
