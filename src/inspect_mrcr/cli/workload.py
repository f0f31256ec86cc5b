"""Estimates of the requests that a run sends, of its margin of error and of its cost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inspect_mrcr.bins import Cell
from inspect_mrcr.cli.billing import Prices, RequestSize, compute_cost
from inspect_mrcr.metadata import Provenance
from inspect_mrcr.samples import SampleSpec
from inspect_mrcr.stats.intervals import Observation, compute_max_margin
from inspect_mrcr.tokens import estimate_tokens

# The assumed number of passages in the few-shot examples that open a prompt. Each passage is
# assumed to be as long as the answer.
_EXAMPLE_PASSAGE_COUNT = 6


@dataclass(frozen=True)
class Workload:
    """The samples and requests of one cell, or of a whole run.

    Attributes:
        samples: The number of samples.
        fit: The number of samples that fit in the context window. Only those are sent.
        requests: The size of each request, in the model's tokens.
        margin: The margin of error: the half-width of the score's 95% confidence interval at a
            score of 50%, where the interval is widest. It is None if no sample is sent.
    """

    samples: int
    fit: int
    requests: Sequence[RequestSize]
    margin: float | None

    @property
    def input_tokens(self) -> int:
        """The total number of tokens in the prompts."""
        return sum(request.input for request in self.requests)

    @property
    def output_tokens(self) -> int:
        """The total number of tokens in correct replies, plus the allowance for reasoning."""
        return sum(request.output for request in self.requests)

    def cost(self, prices: Prices, cached: bool) -> float:
        """Return the cost at `prices`. If `cached` is true, the prompt cache's prices apply.

        If `prices.long` is None, no surcharge is added, so the result is a lower bound.
        """
        return sum(compute_cost(request, prices, cached) for request in self.requests)


class Plan(NamedTuple):
    """The workload of one epoch of a task.

    Attributes:
        cells: The workload of each cell.
        total: The workload of all the cells together.
        window: The context window, in the dataset's tokens. Longer samples are not sent.
        notes: The assumptions behind the estimates.
    """

    cells: dict[Cell, Workload]
    total: Workload
    window: int | None = None
    notes: Sequence[str] = ()


def estimate_workload(
    specs: Sequence[SampleSpec],
    provenance: Provenance,
    context_window: int | None,
    token_ratio: float,
    reasoning_tokens: int,
) -> Workload:
    """Estimate the workload of `specs`.

    Args:
        context_window: The context window, in the dataset's tokens. Longer samples are not sent.
        token_ratio: The model's tokens per dataset token.
        reasoning_tokens: The tokens to add to each request that generates a reply.
    """
    sent_specs = [spec for spec in specs if spec.fits(context_window)]
    requests = [
        RequestSize(
            input=round(request.input * token_ratio),
            output=round(request.output * token_ratio) + reasoning_tokens if request.output else 0,
            cache_write=round(request.cache_write * token_ratio),
            read=round(request.read * token_ratio),
        )
        for request in _estimate_requests(sent_specs, provenance)
    ]
    # The margin depends only on how samples share conversations, so no score values are needed.
    observations = [
        Observation(spec.cell, spec.conversation, spec.group, {}) for spec in sent_specs
    ]
    margin = compute_max_margin(observations) if observations else None
    return Workload(len(specs), len(sent_specs), requests, margin)


def _estimate_requests(
    specs: Sequence[SampleSpec], provenance: Provenance
) -> Iterator[RequestSize]:
    """Yield the size of each request that `specs` make, in the dataset's tokens."""
    # `spec.tokens` includes the answer in OpenAI's data and in generated data, but not in Google's.
    length_includes_answer = provenance.grader == "openai" or provenance.pool is not None
    question_counts = Counter((spec.cell, spec.conversation) for spec in specs)
    cached_conversations = set()
    for spec in specs:
        answer_tokens = estimate_tokens(spec.answer)
        question_tokens = estimate_tokens(spec.question)
        prompt_tokens = spec.tokens - answer_tokens if length_includes_answer else spec.tokens
        conversation = (spec.cell, spec.conversation)
        if provenance.mode == "likelihood":
            # This mode scores the answer after three contexts: the whole prompt, a prompt with
            # only the needles, and a prompt with no turns. If there are exactly two needles, the
            # whole prompt is sent a second time, to score the needle that is not the answer.
            no_turns_tokens = _EXAMPLE_PASSAGE_COUNT * answer_tokens + question_tokens
            needles_only_tokens = no_turns_tokens + spec.cell.needles * answer_tokens
            whole_prompt_lengths = [prompt_tokens] * (2 if spec.cell.needles == 2 else 1)
            for context_tokens in (*whole_prompt_lengths, needles_only_tokens, no_turns_tokens):
                yield RequestSize(min(context_tokens, prompt_tokens) + answer_tokens)
        elif question_counts[conversation] == 1:
            # No other sample shares this conversation, so it is not cached.
            yield RequestSize(prompt_tokens, answer_tokens)
        elif conversation in cached_conversations:
            yield RequestSize(prompt_tokens, answer_tokens, read=prompt_tokens - question_tokens)
        else:
            cached_conversations.add(conversation)
            yield RequestSize(
                prompt_tokens, answer_tokens, cache_write=prompt_tokens - question_tokens
            )
