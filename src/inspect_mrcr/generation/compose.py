"""Composing the conversation that a `ConversationSpec` describes.

The needles must not be identifiable without reading the question. For that reason:

- Other requests, the decoys, repeat exactly as often as the needles' request.
- Each repeated request has near misses, which differ in one of format, topic and style.
- The turns are shuffled uniformly. Spacing the needles evenly would reveal their ordinals.

A distractor is any turn that is not a needle. A filler turn is a distractor for a random request,
which is added to reach the conversation's length.

Changing the order of the random draws in this module changes the conversation that a seed gives.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice

from inspect_mrcr.generation.conversation_spec import ConversationSpec, list_group_requests
from inspect_mrcr.generation.pool import Passage
from inspect_mrcr.prompts.conversation import Question, Request, Turn
from inspect_mrcr.prompts.dialects import Dialect, FewShotExample
from inspect_mrcr.prompts.parser import Prompt
from inspect_mrcr.stable_random import StableRandom
from inspect_mrcr.tokens import estimate_tokens

# Filling stops after this many passages have been too long for the remaining tokens.
_MAX_REJECTED_PASSAGES = 8

# A turn, and its token count including the request.
type _SizedTurn = tuple[Turn, int]

# A request with one field replaced by "". Two requests that differ only in that field have the same
# key, so they are near misses of each other.
type _NearMissKey = tuple[str | None, ...]


def compose_prompt(spec: ConversationSpec, question: str) -> Prompt:
    """Return the whole prompt, ending in `question`. The text before it depends only on `spec`."""
    composer = _Composer(spec)
    return Prompt(spec.dialect.write_prompt(composer.examples, composer.draw_turns(), question))


def compose_needles(spec: ConversationSpec, question_index: int, question: str) -> Prompt:
    """Return the prompt with only one question's needles, without drawing most distractors."""
    composer = _Composer(spec)
    request = spec.questions[question_index].request
    turns = [Turn(request, needle.text) for needle in composer.needle_groups[request]]
    return Prompt(spec.dialect.write_prompt(composer.examples, turns, question))


class _Composer:
    """The state of one conversation while it is composed.

    The constructor draws the needle groups and the few-shot examples. `draw_turns` draws the rest.
    """

    def __init__(self, spec: ConversationSpec) -> None:
        self.needle_groups = groups = spec.draw_needle_groups()
        self._spec = spec
        self._rng = StableRandom(spec.seed, "compose")
        self._turns: list[Turn] = []
        self._token_count = 0
        self._used_texts = {needle.text for needles in groups.values() for needle in needles}
        self._passage_iterators: dict[Request, Iterator[Passage]] = {}
        self._all_requests = spec.pool.list_requests(
            spec.dialect.has_styles, min_passages=1, max_tokens=spec.max_passage_tokens
        )
        self._near_miss_index = _build_near_miss_index(tuple(self._all_requests))
        group_requests = list_group_requests(
            spec.dialect, spec.pool, spec.needle_count, spec.max_passage_tokens
        )
        # At most a quarter of the requests that have enough passages become additional decoys.
        self._max_extra_decoy_count = len(group_requests) // 4
        self._decoy_candidates = self._rng.iter_shuffled(
            request for request in group_requests if request not in groups
        )
        # A single needle group needs a decoy. Several groups are decoys for each other.
        decoys = [next(self._decoy_candidates)] if len(groups) == 1 else []
        # Each of these requests must occur exactly once for each needle, so none of them may be
        # drawn again as a near miss.
        self._repeated_requests = {*groups, *decoys}
        repeated_example_turns = list(islice(self._iter_turns(next(self._decoy_candidates)), 2))
        for request, needles in groups.items():
            self._add_group(request, [self._create_turn(request, needle) for needle in needles])
        for decoy in decoys:
            self._add_group(decoy, self._iter_turns(decoy))
        # As in Google's data, the first example has two random requests, and the second example has
        # the same request twice.
        self.examples = [
            self._draw_example(list(islice(self._iter_filler_turns(), 2)), ordinal=1),
            self._draw_example(repeated_example_turns, ordinal=2),
        ]

    def draw_turns(self) -> list[Turn]:
        """Draw distractors up to the spec's length, and return all turns in conversation order."""
        self._token_count += self._estimate_fixed_tokens()
        unused_requests = (
            request for request in self._decoy_candidates if request not in self._passage_iterators
        )
        for decoy in islice(unused_requests, self._max_extra_decoy_count):
            # Decoys are added only until the conversation has half of its target length.
            if self._token_count > self._spec.total_tokens / 2:
                break
            self._add_group(decoy, self._iter_turns(decoy))
        self._add_filler_turns()
        # The shuffle decides which positions a needle group occupies. The needles then fill those
        # positions in the spec's order, so that the target needle has the ordinal in the question.
        needles = {request: iter(group) for request, group in self.needle_groups.items()}
        return [
            Turn(turn.request, next(needles[turn.request]).text)
            if turn.request in needles
            else turn
            for turn in self._rng.iter_shuffled(self._turns)
        ]

    def _draw_example(self, sized_turns: Sequence[_SizedTurn], ordinal: int) -> FewShotExample:
        """Return a few-shot example whose answer is its `ordinal`-th turn.

        The example's tokens are added to the conversation's token count.
        """
        target, target_tokens = sized_turns[ordinal - 1]
        self._token_count += target_tokens + sum(tokens for _, tokens in sized_turns)
        question = Question(target.request, ordinal, self._spec.dialect.draw_prefix(self._rng))
        return FewShotExample([turn for turn, _ in sized_turns], question, target.text)

    def _estimate_fixed_tokens(self) -> int:
        """Estimate the length of the prompt's headers and questions, plus the longest answer."""
        spec, dialect = self._spec, self._spec.dialect
        empty_examples = [FewShotExample([], example.question, "") for example in self.examples]
        messages = dialect.write_prompt(
            empty_examples, [], dialect.write_question(spec.questions[0])
        )
        # A random prefix has more tokens than `estimate_tokens` gives, because that is calibrated
        # on English. The allowance is three tokens for each character of one prefix.
        prefix_tokens = 3 * dialect.prefix_length
        text_tokens = sum(estimate_tokens(message.text) for message in messages)
        return text_tokens + prefix_tokens + spec.max_answer_tokens

    def _add_group(self, request: Request, sized_turns: Iterable[_SizedTurn]) -> None:
        """Add as many turns as there are needles, and one near miss for each request field."""
        self._repeated_requests.add(request)
        self._add_turns(sized_turns, self._spec.needle_count)
        for key in _list_near_miss_keys(request):
            if near_misses := [
                near_miss
                for near_miss in self._near_miss_index[key]
                if near_miss not in self._repeated_requests
            ]:
                self._add_turns(self._iter_turns(self._rng.choice(near_misses)), max_count=1)

    def _add_turns(self, sized_turns: Iterable[_SizedTurn], max_count: int) -> None:
        for turn, tokens in islice(sized_turns, max_count):
            self._turns.append(turn)
            self._token_count += tokens

    def _add_filler_turns(self) -> None:
        """Add each filler turn that brings the token count closer to the spec's length."""
        rejected_count = 0
        for turn, tokens in self._iter_filler_turns():
            if self._token_count + tokens / 2 <= self._spec.total_tokens:
                self._turns.append(turn)
                self._token_count += tokens
            elif (rejected_count := rejected_count + 1) == _MAX_REJECTED_PASSAGES:
                return

    def _iter_filler_turns(self) -> Iterator[_SizedTurn]:
        """Yield turns for random requests. Decoy requests are used only when the others run out."""
        for is_decoy_pass in (False, True):
            requests = [
                request
                for request in self._all_requests
                if (request in self._repeated_requests) == is_decoy_pass
                and request not in self.needle_groups
            ]
            while requests:
                index = self._rng.draw_index(len(requests))
                if sized_turn := next(self._iter_turns(requests[index]), None):
                    yield sized_turn
                else:
                    del requests[index]

    def _iter_turns(self, request: Request) -> Iterator[_SizedTurn]:
        """Yield turns for `request` whose passages have not been drawn yet."""
        if request not in self._passage_iterators:
            self._passage_iterators[request] = self._spec.pool.iter_passages(
                request, self._rng, self._spec.max_passage_tokens
            )
        for passage in self._passage_iterators[request]:
            if passage.text not in self._used_texts:
                self._used_texts.add(passage.text)
                yield self._create_turn(request, passage)

    def _create_turn(self, request: Request, passage: Passage) -> _SizedTurn:
        request_tokens = _estimate_request_tokens(self._spec.dialect, request)
        return Turn(request, passage.text), request_tokens + passage.tokens


@cache
def _estimate_request_tokens(dialect: Dialect, request: Request) -> int:
    """Estimate the tokens that a turn adds to the prompt in addition to its passage."""
    return estimate_tokens(
        dialect.write_labelled_turn(Turn(request, ""))
        if dialect.is_single_message
        else dialect.write_request(request)
    )


@lru_cache(maxsize=16)
def _build_near_miss_index(requests: Sequence[Request]) -> dict[_NearMissKey, list[Request]]:
    """Return the requests that have each key, which are near misses of one another."""
    requests_by_key = defaultdict(list)
    for request in requests:
        for key in _list_near_miss_keys(request):
            requests_by_key[key].append(request)
    return requests_by_key


def _list_near_miss_keys(request: Request) -> list[_NearMissKey]:
    return [
        (*request[:index], "", *request[index + 1 :])
        for index, field in enumerate(request)
        if field is not None
    ]
