"""The interface of a passage pool, and its implementation for a fixed list of passages."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, Protocol

from inspect_mrcr.prompts.conversation import Request, Turn
from inspect_mrcr.stable_random import StableRandom


class Passage(NamedTuple):
    """A passage's text and its `o200k_base` token count."""

    text: str
    tokens: int


class Pool(Hashable, Protocol):
    """A source of passages for requests.

    In each method, `has_styles=True` selects the requests that name a style, and `has_styles=False`
    selects the requests that do not. Passages longer than `max_tokens` are ignored.
    """

    @property
    def fingerprint(self) -> str:
        """A hash that changes whenever the passages do."""

    def list_requests(
        self, has_styles: bool, min_passages: int, max_tokens: int
    ) -> Sequence[Request]:
        """Return the requests that have at least `min_passages` passages."""

    def iter_passages(
        self, request: Request, rng: StableRandom, max_tokens: int
    ) -> Iterator[Passage]:
        """Yield the passages for `request` in random order."""

    def get_distractor_token_capacity(
        self, has_styles: bool, max_tokens: int, group_count: int
    ) -> float:
        """Return a lower bound on the total length of the passages available as distractors.

        A request that a question is about supplies needles, not distractors. Any `group_count`
        requests may be chosen for questions, so the `group_count` requests with the most tokens are
        not counted.
        """


class FinitePool:
    """A `Pool` of a fixed list of passages.

    Args:
        turns: The passages with their requests. No two may have the same text.
        token_counts: The token count of each turn's passage.
    """

    def __init__(
        self, fingerprint: str, turns: Sequence[Turn], token_counts: Sequence[int]
    ) -> None:
        self.fingerprint = fingerprint
        # Each request's passages are sorted by token count, and then by text. Changing this order
        # would change the conversations that a seed generates.
        self._passages: dict[Request, list[Passage]] = defaultdict(list)
        for tokens, (request, text) in sorted(
            zip(token_counts, turns, strict=True), key=lambda pair: (pair[0], pair[1].text)
        ):
            # A passage with a style is also listed under the same request without a style.
            for pool_request in {request, request._replace(style=None)}:
                self._passages[pool_request].append(Passage(text, tokens))
        self._token_counts = {
            request: [passage.tokens for passage in passages]
            for request, passages in self._passages.items()
        }

    def iter_passages(
        self, request: Request, rng: StableRandom, max_tokens: int
    ) -> Iterator[Passage]:
        passage_count = bisect_right(self._token_counts[request], max_tokens)
        return rng.iter_shuffled(self._passages[request][:passage_count])

    # The result is cached because every conversation calls this, mostly with the same arguments.
    # The cache keeps the pool alive (B019), which is harmless because an opened pool is kept until
    # the process exits.
    @cache  # noqa: B019
    def list_requests(
        self, has_styles: bool, min_passages: int, max_tokens: int
    ) -> Sequence[Request]:
        return [
            request
            for request, token_counts in self._token_counts.items()
            if (request.style is not None) == has_styles
            and bisect_right(token_counts, max_tokens) >= min_passages
        ]

    @cache  # noqa: B019
    def get_distractor_token_capacity(
        self, has_styles: bool, max_tokens: int, group_count: int
    ) -> float:
        request_totals = sorted(
            sum(token_counts[: bisect_right(token_counts, max_tokens)])
            for request, token_counts in self._token_counts.items()
            if (request.style is not None) == has_styles
        )
        return sum(request_totals[:-group_count])
