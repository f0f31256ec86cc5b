"""Choosing a generated conversation's length and questions, before it is composed.

A needle group is a request that occurs once for each needle, together with its passages. A near
miss is a request that differs from a group's request in only one of format, topic and style.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice

from inspect_mrcr.bins import ALL_BINS, PUBLISHED_BINS, Cell, format_bin
from inspect_mrcr.console import format_count
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.generation.pool import Passage, Pool
from inspect_mrcr.prompts.conversation import Question, Request
from inspect_mrcr.prompts.dialects import MICHELANGELO, Dialect
from inspect_mrcr.stable_random import StableRandom

# Increment this when a change makes the same seed and pool give different bytes.
GENERATOR_VERSION = "generator-1"

# Lengths are estimated without a tokenizer. To allow for the error, a target length differs from
# each bound of its bin by at least this fraction of the bound.
_BIN_MARGIN = 0.07

# The estimate is least accurate for short prompts, so the first bin has a larger upper margin.
_FIRST_BIN_MARGIN = 0.1

# The tokens reserved for each turn's request, and for the prompt's headers and questions.
_REQUEST_TOKENS = 16
_FIXED_TOKENS = 160

# The few-shot examples contain six passages, and the answer is a seventh.
_FIXED_PASSAGE_COUNT = 7


@dataclass(frozen=True)
class ConversationSpec:
    """The parameters that determine one generated conversation.

    Attributes:
        seed: The seed of every random choice. It is different for each conversation.
        needle_count: The number of turns in each needle group.
        questions: The questions about the conversation. Each is one sample.
        total_tokens: The target length of the prompt plus the longest answer.
        max_passage_tokens: The length limit on every passage. Needles and distractors have the
            same limit, so that length does not identify the needles.
    """

    dialect: Dialect
    pool: Pool
    seed: str
    needle_count: int
    questions: Sequence[Question]
    total_tokens: int
    max_passage_tokens: int

    def draw_needle_groups(self) -> dict[Request, list[Passage]]:
        """Return the needles of each request that a question is about, in conversation order."""
        groups: dict[Request, list[Passage]] = {}
        used_texts: set[str] = set()
        for request, ordinal, _, _ in self.questions:
            if request not in groups:
                candidates = self.iter_needles(request, len(groups), used_texts)
                target_needle, *other_needles = islice(candidates, self.needle_count)
                groups[request] = [
                    *other_needles[: ordinal - 1],
                    target_needle,
                    *other_needles[ordinal - 1 :],
                ]
        return groups

    def iter_needles(
        self, request: Request, group_index: int, used_texts: set[str]
    ) -> Iterator[Passage]:
        """Yield a group's passages that are not in `used_texts`, and add each one to that set."""
        rng = StableRandom(self.seed, f"needles/{group_index}" if group_index else "needles")
        for passage in self.pool.iter_passages(request, rng, self.max_passage_tokens):
            if passage.text not in used_texts:
                used_texts.add(passage.text)
                yield passage

    @cached_property
    def target_needles(self) -> list[Passage]:
        """The target needle of each question."""
        if len(self.questions) == 1:
            # The target needle is drawn first, so the other needles are not needed yet.
            return [next(self.iter_needles(self.questions[0].request, 0, set()))]
        groups = self.draw_needle_groups()
        return [groups[request][ordinal - 1] for request, ordinal, _, _ in self.questions]

    @cached_property
    def max_answer_tokens(self) -> int:
        """The length of the longest target needle."""
        return max(needle.tokens for needle in self.target_needles)


# The result is cached because every question about a conversation needs the same spec.
@lru_cache(maxsize=64)
def create_conversation_spec(
    dialect: Dialect, pool: Pool, cell: Cell, seed: int, index: int, question_count: int
) -> ConversationSpec:
    """Return the spec of the conversation at `index` in `cell`, independently of all others.

    Raises:
        ParameterError: If the needles exceed the bin's token limit, or the pool is too small.
    """
    cell_seed = f"{GENERATOR_VERSION}/{pool.fingerprint}/{dialect.name}/{seed}/{cell}"
    if question_count > 1:
        cell_seed += f"/{question_count}-questions"
    rng = StableRandom(cell_seed, index)
    budget = _TokenBudget(dialect, pool, cell, question_count)
    total_tokens = budget.draw_total_tokens(rng)
    max_passage_tokens = budget.get_max_passage_tokens(total_tokens)
    spec = ConversationSpec(
        dialect,
        pool,
        seed=f"{cell_seed}/{index}",
        needle_count=cell.needles,
        questions=[],
        total_tokens=total_tokens,
        max_passage_tokens=max_passage_tokens,
    )
    candidates = rng.iter_shuffled(
        list_group_requests(dialect, pool, cell.needles, max_passage_tokens)
    )
    requests = (
        budget.select_group_requests(spec, candidates) if question_count > 1 else [next(candidates)]
    )
    # Each block of `cell.needles` consecutive samples asks for every ordinal once, in a shuffled
    # order. With several questions for each conversation, all blocks use the same order. Otherwise
    # a conversation could ask for one ordinal more often than it has needle groups, and two of its
    # questions would be identical.
    block_index = 0 if question_count > 1 else index // cell.needles
    ordinal_rng = StableRandom(cell_seed, "ordinals", block_index)
    ordinal_cycle = list(ordinal_rng.iter_shuffled(range(1, cell.needles + 1)))
    sample_indexes = range(index * question_count, (index + 1) * question_count)
    ordinals = [ordinal_cycle[sample_index % cell.needles] for sample_index in sample_indexes]
    questions = [
        Question(request, ordinal, dialect.draw_prefix(rng))
        for request, ordinal in _assign_requests(ordinals, requests)
    ]
    # The prompt alone must also be in the bin, because Google's bins do not count the answer.
    total_tokens = max(total_tokens, budget.min_total_tokens + max_passage_tokens)
    return replace(spec, questions=questions, total_tokens=total_tokens)


def list_group_requests(
    dialect: Dialect, pool: Pool, needle_count: int, max_passage_tokens: int
) -> Sequence[Request]:
    """Return the requests that have enough passages for a needle group or a few-shot example."""
    # The second few-shot example repeats a request, so it needs two passages.
    return pool.list_requests(
        dialect.has_styles, min_passages=max(2, needle_count), max_tokens=max_passage_tokens
    )


def _assign_requests(
    ordinals: Iterable[int], requests: Sequence[Request]
) -> Iterator[tuple[Request, int]]:
    """Pair each ordinal with the least used request that has not been paired with it yet."""
    assigned_ordinals: dict[Request, list[int]] = {request: [] for request in requests}
    for ordinal in ordinals:
        request = min(
            (request for request in requests if ordinal not in assigned_ordinals[request]),
            key=lambda request: len(assigned_ordinals[request]),
        )
        assigned_ordinals[request].append(ordinal)
        yield request, ordinal


@dataclass(frozen=True)
class _TokenBudget:
    """The length limits on the conversations of one cell."""

    dialect: Dialect
    pool: Pool
    cell: Cell
    question_count: int

    @property
    def min_total_tokens(self) -> int:
        return int(self.cell.bin / 2 * (1 + _BIN_MARGIN))

    @property
    def max_total_tokens(self) -> int:
        margin = _FIRST_BIN_MARGIN if self.cell.bin == ALL_BINS[0] else _BIN_MARGIN
        return int(self.cell.bin * (1 - margin))

    @property
    def min_group_count(self) -> int:
        """The number of needle groups that are needed for all questions to be distinct.

        The minimum is 2, because a model could identify the only repeated request without reading
        the question.
        """
        return max(2, math.ceil(self.question_count / self.cell.needles))

    @property
    def near_miss_count(self) -> int:
        """The number of turns that are reserved for the near misses of each needle group."""
        # A request has one near miss for each field, so a request without a style has only two.
        # From the 8k bin up, three are reserved anyway, because changing that would change the
        # conversations of `generator-1`.
        return 3 if self.dialect.has_styles or self.cell.bin in PUBLISHED_BINS else 2

    def draw_total_tokens(self, rng: StableRandom) -> int:
        """Return a random length in the bin, or the maximum if the random one is not feasible.

        Raises:
            ParameterError: If the maximum is not feasible either.
        """
        random_offset = rng.draw_index(self.max_total_tokens - self.min_total_tokens)
        for total_tokens in (self.min_total_tokens + random_offset, self.max_total_tokens):
            if not (reason := self._explain_infeasibility(total_tokens)):
                return total_tokens
        suggestions = " or ".join(self._iter_feasible_parameters())
        raise ParameterError(f"{reason} It works with {suggestions}." if suggestions else reason)

    def get_max_passage_tokens(self, total_tokens: int) -> int:
        """Return the passage length limit that keeps `min_group_count` groups in `total_tokens`."""
        turns_per_group = self.cell.needles + self.near_miss_count
        passage_count = self.min_group_count * turns_per_group + _FIXED_PASSAGE_COUNT
        tokens_per_turn = (total_tokens - _FIXED_TOKENS) // passage_count
        return min(self.dialect.max_passage_tokens, tokens_per_turn - _REQUEST_TOKENS)

    def select_group_requests(
        self, spec: ConversationSpec, candidates: Iterable[Request]
    ) -> list[Request]:
        """Return the requests of the needle groups, up to one for each question.

        Requests are taken from `candidates` while their groups fit in `spec.total_tokens`. More
        groups are better, because the scores of questions about different groups are less
        correlated. At least `min_group_count` groups always fit, because `get_max_passage_tokens`
        ensures it.
        """
        max_turn_tokens = spec.max_passage_tokens + _REQUEST_TOKENS
        reserved_tokens = _FIXED_TOKENS + _FIXED_PASSAGE_COUNT * max_turn_tokens
        requests: list[Request] = []
        used_texts: set[str] = set()
        for request in islice(candidates, self._get_max_group_count(spec.max_passage_tokens)):
            needles = spec.iter_needles(request, len(requests), used_texts)
            reserved_tokens += self.near_miss_count * max_turn_tokens + sum(
                needle.tokens + _REQUEST_TOKENS for needle in islice(needles, spec.needle_count)
            )
            if reserved_tokens > spec.total_tokens:
                break
            requests.append(request)
        return requests

    def _get_max_group_count(self, max_passage_tokens: int) -> int:
        """Return the largest group count that leaves enough distractors to fill the bin."""
        request_count = self._count_group_requests(max_passage_tokens)
        # At most a quarter of the requests that have enough passages become needle groups.
        upper_limit = min(self.question_count, request_count // 4)
        for group_count in range(upper_limit, self.min_group_count, -1):
            if self.max_total_tokens <= self.pool.get_distractor_token_capacity(
                self.dialect.has_styles, max_passage_tokens, group_count
            ):
                return group_count
        return self.min_group_count

    def _count_group_requests(self, max_passage_tokens: int) -> int:
        return len(
            list_group_requests(self.dialect, self.pool, self.cell.needles, max_passage_tokens)
        )

    def _explain_infeasibility(self, total_tokens: int) -> str:
        """Return why no conversation of `total_tokens` can be composed, or "" if one can."""
        dialect, cell = self.dialect, self.cell
        if dialect.has_styles and not self.pool.list_requests(
            has_styles=True, min_passages=1, max_tokens=dialect.max_passage_tokens
        ):
            return "The pool has no styles, which dialect=google needs. Use dialect=openai."
        max_passage_tokens = self.get_max_passage_tokens(total_tokens)
        request_count = self._count_group_requests(max_passage_tokens)
        if not request_count and self._count_group_requests(dialect.max_passage_tokens):
            question_clause = (
                f" and {self.question_count} questions" if self.question_count > 1 else ""
            )
            return (
                f"The {format_bin(cell.bin)} bin is too short for "
                f"{format_count(cell.needles, 'needle')}{question_clause}: with the distractors "
                f"and few-shot examples, passages are limited to {max(0, max_passage_tokens):,} "
                "tokens, and too few of the pool's passages are that short."
            )
        # The second few-shot example needs one more repeated request.
        if request_count < self.min_group_count + 1:
            return (
                f"The pool is too small for {cell}: it needs {self.min_group_count + 1} requests "
                f"that each have {max(2, cell.needles)} passages of at most "
                f"{max_passage_tokens:,} tokens, and has {request_count}. Add passages."
            )
        required_tokens = cell.bin * (1 - _BIN_MARGIN)
        available_tokens = self.pool.get_distractor_token_capacity(
            dialect.has_styles,
            max_passage_tokens,
            self.min_group_count if self.question_count > 1 else 1,
        )
        if available_tokens < required_tokens:
            return (
                f"The pool is too small for {cell}: it needs {required_tokens:,.0f} tokens in "
                f"passages of at most {max_passage_tokens:,} tokens, and has "
                f"{available_tokens:,.0f}. Add passages."
            )
        return ""

    def _iter_feasible_parameters(self) -> Iterator[str]:
        """Yield the nearest feasible value of each parameter that has one, as `name=value`."""
        needle_count, upper_bound = self.cell
        fewer_questions = {
            f"questions={count}": replace(self, question_count=count)
            for count in range(self.question_count - 1, 0, -1)
        }
        # Michelangelo's task has no `needles` parameter.
        fewer_needles = {
            f"needles={count}": replace(self, cell=Cell(count, upper_bound))
            for count in range(needle_count - 1, 0, -1)
            if self.dialect is not MICHELANGELO
        }
        nearest_bins = {
            f"bins={format_bin(bound)}": replace(self, cell=Cell(needle_count, bound))
            for bound in sorted(ALL_BINS, key=lambda bound: abs(math.log2(bound / upper_bound)))
        }
        for alternatives in (fewer_questions, fewer_needles, nearest_bins):
            for parameter, budget in alternatives.items():
                if not budget._explain_infeasibility(budget.max_total_tokens):
                    yield parameter
                    break
