"""Controls: modified conversations that separate the causes of a score.

`needles_only` removes the distractors, to measure the effect of length. `reshuffled` rotates the
passages of each repeated request, to detect a model that has memorised the published answers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from inspect_mrcr.console import format_count, print_notice, track_progress
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.options import Control
from inspect_mrcr.prompts.conversation import Request
from inspect_mrcr.prompts.parser import ParsedPrompt, Prompt
from inspect_mrcr.samples import ConversationSource, SampleSpec
from inspect_mrcr.stable_random import StableRandom
from inspect_mrcr.tokens import estimate_tokens


class NeedlesOnlyConversation(ConversationSource, frozen=True):
    """The conversation that `original` refers to, without its distractors."""

    original: dict[str, Any]

    def load(self, question: str) -> Prompt:
        return ConversationSource.deserialize(self.original).load_needles(question)


class ReshuffledConversation(ConversationSource, frozen=True):
    """The conversation that `original` refers to, with each request's passages rotated.

    The passages of every request are rotated, not only the needles, so that samples that shared a
    conversation still share it. The id in `conversation` seeds the rotations.
    """

    original: dict[str, Any]
    conversation: str

    def load(self, question: str) -> Prompt:
        prompt = ConversationSource.deserialize(self.original).load(question)
        assert prompt.parsed, "apply_control skips the samples that cannot be parsed"
        rotated_turns = {}
        for request, turns in prompt.parsed.turns_by_request.items():
            shift = _draw_shift(self.conversation, request, len(turns))
            rotated_turns[request] = iter(turns[shift:] + turns[:shift])
        return prompt.replace_passages(
            next(rotated_turns[turn.request]).turn.text for turn, _, _, _ in prompt.turns
        )


def apply_control(specs: Sequence[SampleSpec], control: Control) -> Sequence[SampleSpec]:
    """Return the samples under `control`, with the same ids and cells.

    This loads each sample's needles, because the sample's new answer or token count must be known
    before the sample runs.
    A sample that lacks the necessary needles is skipped, with a notice.

    Raises:
        ParameterError: If every sample is skipped.
    """
    min_needles = 2 if control == "reshuffled" else 1
    control_specs = []
    for spec in track_progress(specs, f"Applying control={control}"):
        needles_prompt = spec.source.load_needles(spec.question)
        parsed = needles_prompt.parsed
        if parsed and parsed.target_needle and len(parsed.needles) >= min_needles:
            control_specs.append(
                _reshuffle_needles(spec, parsed)
                if control == "reshuffled"
                else _remove_distractors(spec, needles_prompt)
            )
    requirement = f"control={control} needs {min_needles} or more needles, including the target"
    if not control_specs:
        raise ParameterError(f"{requirement}, which no selected sample has. Select more needles.")
    if skipped_count := len(specs) - len(control_specs):
        print_notice(f"Skipped {format_count(skipped_count, 'sample')}: {requirement}.")
    return control_specs


def _remove_distractors(spec: SampleSpec, needles_prompt: Prompt) -> SampleSpec:
    """Return `spec` with `needles_prompt`, which has no distractors, as its prompt."""
    prompt_tokens = sum(estimate_tokens(message.text) for message in needles_prompt)
    return replace(
        spec,
        tokens=prompt_tokens + estimate_tokens(spec.answer),
        prompt_tokens=None,
        # Without distractors, two samples share a conversation only if they ask about the same
        # needles. So the needle group's id becomes the conversation's id.
        conversation=spec.group,
        depth=None,
        source=NeedlesOnlyConversation(original=spec.source.serialize()),
    )


def _reshuffle_needles(spec: SampleSpec, parsed: ParsedPrompt) -> SampleSpec:
    """Return `spec` with a new prefix, and with the answer that the rotated needles give."""
    question, needle_count = parsed.question, len(parsed.needles)
    shift = _draw_shift(spec.conversation, question.request, needle_count)
    new_target = parsed.needles[(question.ordinal - 1 + shift) % needle_count]
    prefix = parsed.dialect.draw_prefix(StableRandom("reshuffled", spec.group, question.prefix))
    return replace(
        spec,
        question=spec.question.replace(question.prefix, prefix, 1),
        answer=parsed.dialect.write_answer(prefix, new_target.turn.text),
        prefix=prefix,
        # The 1-based ordinal to which the rotation moved the passage of the published answer.
        published_needle=(question.ordinal - 1 - shift) % needle_count + 1,
        source=ReshuffledConversation(
            original=spec.source.serialize(), conversation=spec.conversation
        ),
    )


def _draw_shift(conversation: str, request: Request, passage_count: int) -> int:
    """Return the left rotation of a request's passages, from 1 to `passage_count - 1`."""
    return 1 + StableRandom("reshuffled", conversation, *request).draw_index(passage_count - 1)
