"""Parsing a prompt into its turns and its question, and editing its passages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from inspect_mrcr.prompts.conversation import LocatedTurn, Message, Question, Request
from inspect_mrcr.prompts.dialects import Dialect, find_question


@dataclass(frozen=True)
class ParsedPrompt:
    """A prompt's dialect, turns and question."""

    dialect: Dialect
    turns: Sequence[LocatedTurn]
    question: Question

    @cached_property
    def turns_by_request(self) -> dict[Request, list[LocatedTurn]]:
        """The turns of each request, in conversation order."""
        turns: dict[Request, list[LocatedTurn]] = {}
        for located_turn in self.turns:
            turns.setdefault(located_turn.turn.request, []).append(located_turn)
        return turns

    @cached_property
    def hop_turns(self) -> list[LocatedTurn]:
        """The turn that each lookup finds, except for the last lookup. See `Question` for hops.

        The list ends early if the chain is broken: a lookup finds no turn, or finds the last turn,
        which no request follows.
        """
        hop_turns, request = [], self.question.request
        for ordinal in self.question.hop_ordinals:
            hop_turn = self._look_up_turn(request, ordinal)
            if hop_turn is None or hop_turn is self.turns[-1]:
                break
            hop_turns.append(hop_turn)
            request = self._get_next_request(hop_turn)
        return hop_turns

    @cached_property
    def request(self) -> Request | None:
        """The needles' request, or None if the question's chain of hops is broken."""
        if len(self.hop_turns) < len(self.question.hop_ordinals):
            return None
        return (
            self._get_next_request(self.hop_turns[-1]) if self.hop_turns else self.question.request
        )

    @property
    def needles(self) -> list[LocatedTurn]:
        """The turns that have `request`, in conversation order."""
        return self.turns_by_request.get(self.request, []) if self.request else []

    @property
    def target_needle(self) -> LocatedTurn | None:
        """The needle that the question asks for, or None if the prompt does not contain it."""
        return self._look_up_turn(self.request, self.question.ordinal) if self.request else None

    @property
    def candidate_turns(self) -> list[LocatedTurn]:
        """The turns that a model would guess among if it did not do the question's lookups.

        Without hops, the candidates are the needles. With hops, consider each other request that
        occurs as often as the question's request. Each contributes one candidate: its n-th turn,
        where n is the ordinal of the last lookup.
        """
        question_request_turns = self.turns_by_request.get(self.question.request, [])
        if not self.question.hop_ordinals:
            return question_request_turns
        return [
            candidate
            for request, turns in self.turns_by_request.items()
            if request != self.question.request
            and len(turns) == len(question_request_turns)
            and (candidate := self._look_up_turn(request, self.question.ordinal))
        ]

    def _look_up_turn(self, request: Request, ordinal: int) -> LocatedTurn | None:
        """Return the `ordinal`-th turn that has `request`, or None if there is no such turn."""
        turns = self.turns_by_request.get(request, [])
        return turns[ordinal - 1] if 1 <= ordinal <= len(turns) else None

    def _get_next_request(self, located_turn: LocatedTurn) -> Request:
        """Return the request of the turn after `located_turn`, which must not be the last."""
        return self.turns[self.turns.index(located_turn) + 1].turn.request


class Prompt(list[Message]):
    """The messages that a model is sent. Do not modify the list, because `parsed` is cached."""

    @cached_property
    def parsed(self) -> ParsedPrompt | None:
        """The turns and the question, or None if no message contains an MRCR question."""
        if (located_question := find_question(self)) is None:
            return None
        dialect, question, message_index, question_start, _ = located_question
        context = self[:message_index]
        if question_start:
            context.append(Message("user", self[message_index].text[:question_start]))
        return ParsedPrompt(dialect, dialect.parse_turns(context), question)

    @property
    def turns(self) -> Sequence[LocatedTurn]:
        """The conversation's turns. There are none if the prompt has no MRCR question."""
        return self.parsed.turns if self.parsed else []

    @cached_property
    def examples_text(self) -> str:
        """The text before the first turn, which contains the few-shot examples."""
        # Only a single-message prompt has spans. In any other, the examples are the first message.
        span = self.turns[0].span if self.turns else None
        return self[-1].text[: span[0]] if span else self[0].text

    def filter_turns(self, needles: bool, distractors: bool) -> Prompt:
        """Return a copy that keeps the needles, the distractors, both or neither.

        The few-shot examples and the question are always kept.

        Args:
            needles: Whether to keep the needles, the turns whose request the question is about.
            distractors: Whether to keep all other turns.
        """
        needle_request = self.parsed and self.parsed.request
        return self.replace_passages(
            turn.text if (needles if turn.request == needle_request else distractors) else None
            for turn, _, _, _ in self.turns
        )

    def replace_passages(self, passages: Iterable[str | None]) -> Prompt:
        """Return a copy in which only the passages differ.

        Args:
            passages: The new passage for each turn, or None to remove the turn with its request.
        """
        replacements = zip(self.turns, passages, strict=True)
        if self.turns and self.turns[0].span:
            text = _replace_passages_in_text(self[-1].text, replacements)
            return Prompt([*self[:-1], Message("user", text)])
        messages: list[Message | None] = [*self]
        for located_turn, passage in replacements:
            reply_index = located_turn.message_number - 1
            if passage is None:
                messages[reply_index - 1] = messages[reply_index] = None
            else:
                messages[reply_index] = Message("assistant", passage)
        return Prompt(message for message in messages if message)


def _replace_passages_in_text(
    text: str, replacements: Iterable[tuple[LocatedTurn, str | None]]
) -> str:
    """Apply the replacements of `Prompt.replace_passages` to a single-message prompt."""
    parts, offset = [], 0
    for located_turn, passage in replacements:
        assert located_turn.span, "either every turn of a prompt has a span, or none has"
        turn_start, passage_start, turn_end = located_turn.span
        if passage is None:
            parts.append(text[offset:turn_start])
            offset = turn_end
        else:
            parts += [text[offset:passage_start], passage]
            offset = passage_start + len(located_turn.turn.text)
    return "".join([*parts, text[offset:]])
