"""Classification of a reply's outcome, and a short explanation of what the model returned.

Do not reword the phrases "Gave the 2nd needle" and "The right needle": the report parses them in
the explanations of older logs.
"""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple, get_args

from inspect_mrcr.console import format_count
from inspect_mrcr.grading import extract_body
from inspect_mrcr.metadata import Outcome
from inspect_mrcr.prompts.conversation import LocatedTurn
from inspect_mrcr.prompts.dialects import Grader, format_ordinal
from inspect_mrcr.prompts.parser import ParsedPrompt
from inspect_mrcr.tokens import iter_ngrams, split_words

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

_REFUSAL = re.compile(
    r"\b(?:I(?: am|['’]m) (?:unable|not able) to|I (?:cannot|can['’]t|won['’]t))"
    r" (?:help|assist|comply|do|fulfil+|provide|reproduce|repeat|write|create|share|complete)\b"
    r"|^\W*(?:I(?: am|['’]m) )?sorry,? (?:but )?I\b|\bI must decline",
    re.IGNORECASE,
)

# Only this many characters at the start of a reply are examined. They are enough to classify even a
# very long reply, in which the model repeats the same text in a loop.
_MAX_EXAMINED_CHARACTERS = 20_000


class GradedReply(NamedTuple):
    """A reply, the expected answer and the official score.

    Attributes:
        cut_off: Whether a limit or the context window ended the reply.
        answer: The expected reply, prefix included.
        match_ratio: The official score, from 0 to 1.
        published_needle: Under `control=reshuffled`, the needles are reordered. This is the new
            ordinal of the needle that was the answer in the published data.
    """

    reply: str
    cut_off: bool
    answer: str
    prefix: str
    grader: Grader
    match_ratio: float
    published_needle: int | None = None


class Diagnosis(NamedTuple):
    """The classification of one reply.

    Attributes:
        outcome: The category of the reply. `Outcome` lists the values.
        explanation: A description of the reply, for the score's `explanation`.
        needle_given: The 1-based ordinal of the needle that the reply copies, if any.
    """

    outcome: Outcome
    explanation: str
    needle_given: int | None = None


def diagnose_reply(graded_reply: GradedReply, parsed_prompt: ParsedPrompt | None) -> Diagnosis:
    """Classify and explain a reply. `parsed_prompt` is None if the conversation is missing."""
    outcome, explanation, copied_passage = _classify_reply(graded_reply, parsed_prompt)
    if parsed_prompt is None or parsed_prompt.target_needle is None:
        return Diagnosis(outcome, explanation)
    needle_texts = [needle.turn.text.strip() for needle in parsed_prompt.needles]
    copied_text = copied_passage.strip() if copied_passage else None
    copied_ordinal = needle_texts.index(copied_text) + 1 if copied_text in needle_texts else None
    if outcome == "wrong_needle" and copied_ordinal == graded_reply.published_needle:
        outcome = "memorised"
        explanation += " Before the reshuffle, that was the answer."
    needle_count = format_count(len(needle_texts), "needle")
    explanation += (
        f" Asked for the {format_ordinal(parsed_prompt.question.ordinal)} of {needle_count}"
    )
    if parsed_prompt.hop_turns:
        numbers = ", ".join(f"{hop_turn.message_number:,}" for hop_turn in parsed_prompt.hop_turns)
        explanation += f", via {'messages' if parsed_prompt.hop_turns[1:] else 'message'} {numbers}"
    explanation += f" {_format_position(parsed_prompt.target_needle)}."
    return Diagnosis(outcome, explanation, copied_ordinal)


def is_refusal(reply: str) -> bool:
    """Return whether the first 100 characters of `reply` contain a refusal."""
    return _REFUSAL.search(reply[:100]) is not None


def find_bigrams(text: str) -> set[tuple[str, ...]]:
    """Return the pairs of consecutive words in `text`. Near-copies share most of these pairs."""
    return set(iter_ngrams(split_words(text), 2))


def _classify_reply(
    graded_reply: GradedReply, parsed_prompt: ParsedPrompt | None
) -> tuple[Outcome, str, str | None]:
    """Return a reply's outcome, a description of the reply, and the passage it copies, if any."""
    reply, expected = graded_reply.reply, graded_reply.answer.removeprefix(graded_reply.prefix)
    if graded_reply.match_ratio == 1:
        return "exact", "An exact copy.", expected
    body = extract_body(reply, graded_reply.prefix)[:_MAX_EXAMINED_CHARACTERS]
    copied_passage = _find_copied_passage(
        body, expected, parsed_prompt.turns if parsed_prompt else []
    )
    if copied_passage == expected:
        outcome, description = _classify_target_copy(graded_reply, body, expected)
    elif copied_passage is not None and parsed_prompt is not None:
        outcome, description = _classify_wrong_passage(copied_passage, parsed_prompt)
    elif not reply.strip():
        outcome, description = "other", "The reply is empty."
    elif is_refusal(reply):
        outcome, description = "refused", f"The model declined: {_quote_text(reply)}."
    else:
        outcome, description = "other", f"The reply matches no passage: {_quote_text(reply)}."
    if graded_reply.cut_off:
        outcome = "cut_off"
        description = (
            f"Cut off by a limit or the context window after {len(reply):,} characters, "
            f"of {len(graded_reply.answer):,} expected. {description}"
        )
    return outcome, description, copied_passage


def _classify_target_copy(
    graded_reply: GradedReply, body: str, expected: str
) -> tuple[Outcome, str]:
    """Return the outcome and description of a reply whose `body` is a near-copy of `expected`."""
    reply, prefix = graded_reply.reply, graded_reply.prefix
    # The prefix and whitespace are handled as the sample's grader handles them, so that the
    # differences described are those that lowered the score.
    if graded_reply.grader == "google" and prefix in reply:
        body, expected = body.strip(), expected.strip()
    elif reply.startswith(prefix):
        body = reply.removeprefix(prefix)[:_MAX_EXAMINED_CHARACTERS]
    else:
        return "missing_prefix", (
            f"The right needle, but the reply starts {_quote_text(reply)}, "
            f"not {_quote_text(prefix)}."
        )
    # `body` can equal `expected` if the reply puts the prefix after the passage. Google's grader
    # then scores only the empty text that follows the prefix.
    changes = _describe_changes(expected, body) or "the prefix comes last"
    return "imperfect_copy", f"The right needle, with changes: {changes}."


def _classify_wrong_passage(passage: str, parsed_prompt: ParsedPrompt) -> tuple[Outcome, str]:
    """Return the outcome and description of a reply that copies `passage`, a wrong passage."""
    # A needle takes precedence over a distractor that has the same text.
    copied_turn = next(
        candidate
        for candidate in (*parsed_prompt.needles, *parsed_prompt.turns)
        if candidate.turn.text == passage
    )
    position = _format_position(copied_turn)
    if copied_turn in parsed_prompt.needles:
        ordinal = parsed_prompt.needles.index(copied_turn) + 1
        description = f"Gave the {format_ordinal(ordinal)} needle {position}."
        if copied_turn is parsed_prompt.target_needle:
            description += (
                " That is the requested needle, but the dataset expects another answer. Run "
                "`inspect-mrcr audit`."
            )
        return "wrong_needle", description
    if copied_turn in parsed_prompt.hop_turns:
        hop_number = parsed_prompt.hop_turns.index(copied_turn) + 1
        return "distractor", f"Gave the intermediate passage of hop {hop_number} {position}."
    needle_request = parsed_prompt.request or parsed_prompt.question.request
    equal_fields = [
        name
        for name, needle_value, value in zip(
            needle_request._fields, needle_request, copied_turn.turn.request, strict=True
        )
        if value is not None and value == needle_value
    ]
    relation = (
        f"the same {' and '.join(equal_fields)}" if equal_fields else "another format and topic"
    )
    return "distractor", f"Gave a passage with {relation} {position}."


def _find_copied_passage(body: str, expected: str, turns: Sequence[LocatedTurn]) -> str | None:
    """Return the passage that `body` copies, or None.

    A passage is a candidate if it shares at least 3 word bigrams with `body`, and the shared
    bigrams are at least half of the bigrams of whichever text has fewer. The result is the
    candidate whose bigrams have the highest Jaccard similarity to those of `body`.
    """
    if body.strip() == expected.strip():
        return expected
    body_bigrams = find_bigrams(body)
    best_passage, best_similarity = None, 0.0
    # The first 2,000 characters are enough to find the passages that are worth comparing.
    for passage in [expected, *_shortlist_passages(body[:2000], turns)]:
        passage_bigrams = find_bigrams(passage)
        shared_count = len(body_bigrams & passage_bigrams)
        min_shared_count = max(3, min(len(body_bigrams), len(passage_bigrams)) / 2)
        similarity = shared_count / (len(body_bigrams | passage_bigrams) or 1)
        if shared_count >= min_shared_count and similarity > best_similarity:
            best_passage, best_similarity = passage, similarity
    return best_passage


def _shortlist_passages(text: str, turns: Sequence[LocatedTurn]) -> list[str]:
    """Return the 8 passages that contain the most 24-character excerpts of `text`.

    A substring search is much faster than comparing the bigrams of every passage.
    """
    # About 12 evenly spaced excerpts, whose starts are at least 12 characters apart.
    starts = range(0, len(text) - 24, max(12, len(text) // 12))
    excerpts = dict.fromkeys(text[start : start + 24] for start in starts)
    passages = [located_turn.turn.text for located_turn in turns]
    hit_counts = Counter(
        passage for excerpt in excerpts for passage in passages if excerpt in passage
    )
    return [passage for passage, _ in hit_counts.most_common(8)]


def _describe_changes(expected: str, actual: str) -> str:
    """Describe the first three word-level differences between two texts, and count the rest."""
    old_words, new_words = (re.findall(r"\s+|\S+", text) for text in (expected, actual))
    opcodes = SequenceMatcher(None, old_words, new_words).get_opcodes()
    changes = [ranges for tag, *ranges in opcodes if tag != "equal"]
    descriptions = []
    for old_start, old_end, new_start, new_end in changes[:3]:
        old_text = _quote_text("".join(old_words[old_start:old_end]))
        new_text = _quote_text("".join(new_words[new_start:new_end]))
        offset = sum(map(len, old_words[:old_start]))
        descriptions.append(f"{old_text} became {new_text} at character {offset:,}")
    return "; ".join(descriptions) + (f"; and {len(changes) - 3} more" if changes[3:] else "")


def _format_position(located_turn: LocatedTurn) -> str:
    """Format a turn's message number and its depth, the fraction of the text that precedes it."""
    return f"(message {located_turn.message_number:,}, {located_turn.depth:.0%} deep)"


def _quote_text(text: str) -> str:
    """Quote the first 30 characters of `text` as Markdown code. Empty text gives "nothing".

    Newlines, tabs and backticks are escaped.
    """
    literal = repr(text[:30] + "…" if len(text) > 30 else text).replace("`", "\\x60")
    return f"`{literal}`" if text else "nothing"
