"""The three dialects: the prompt formats of OpenAI, of Google and of the Michelangelo paper.

A dialect's templates are used both to write and to parse prompts.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from string import ascii_letters, digits
from typing import Literal, NamedTuple

from inspect_mrcr.prompts.conversation import LocatedTurn, Message, Question, Request, Turn
from inspect_mrcr.stable_random import StableRandom

DialectName = Literal["openai", "google", "michelangelo"]
Grader = Literal["openai", "google"]

GOOGLE_PREFIX_LENGTH = 12

_EXAMPLES_INTRODUCTION = (
    "Here are some examples of conversations succeeded by a follow-up question answered "
    "correctly:\n"
)
_NO_OTHER_TEXT = "Do not include any other text in your response."
_HOPS_INSTRUCTION = (
    " Then, for N = {later_ordinals} in turn, take the request right after the piece just found, "
    "and find the Nth piece written for an identical request. Always count from 1, from the start "
    "of the conversation. "
)
_HOPS_ENDING = _HOPS_INSTRUCTION + "Prepend {prefix} to the last piece found. " + _NO_OTHER_TEXT

_FIRST_TO_NINTH = (
    *("first", "second", "third", "fourth", "fifth"),
    *("sixth", "seventh", "eighth", "ninth"),
)
_ORDINAL_WORDS = (
    *_FIRST_TO_NINTH,
    *("tenth", "eleventh", "twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth"),
    *("seventeenth", "eighteenth", "nineteenth", "twentieth"),
    *(f"twenty-{word}" for word in _FIRST_TO_NINTH),
    "thirtieth",
    *(f"thirty-{word}" for word in _FIRST_TO_NINTH),
)

# The regular expression for each template field. Lengths are bounded to limit backtracking.
_FIELD_PATTERNS = {
    "format": r"[^\n]{1,80}?",
    "topic": r"[^\n]{1,200}",
    "style": r"[^\n]{1,80}?",
    "prefix": r"\S{1,80}",
    "nth": r"[0-9]{1,4}(?:st|nd|rd|th)",
    "nth_word": "|".join(_ORDINAL_WORDS),
    "later_ordinals": r"[0-9]{1,4}(?:, [0-9]{1,4}){0,99}",
}


class FewShotExample(NamedTuple):
    """A short conversation, a question, and the passage that answers it."""

    turns: Sequence[Turn]
    question: Question
    passage: str


# Without `eq=False`, every cache lookup that has a dialect in its key would hash all the fields.
# With it, a dialect is hashed by identity.
@dataclass(frozen=True, eq=False)
class Dialect:
    """The templates of one publisher's prompts.

    Attributes:
        hop_question_template: The template of a question with more than one lookup.
        speaker: The assistant's label where turns are written as text, such as `Assistant`.
        turn_separator: The text that ends a request or a passage where turns are written as text.
        example_header: The text before a few-shot example. `{}` is the example's number.
        example_footer: The text after a few-shot example.
        is_single_message: Whether the whole prompt is one user message.
        prefix_length: The number of characters in a prefix, the random string that starts an
            answer.
        prefix_separator: The text between the prefix and the passage in an answer.
        max_passage_tokens: The maximum length of a generated passage.
    """

    name: DialectName
    grader: Grader
    request_template: str
    question_template: str
    hop_question_template: str
    speaker: str
    turn_separator: str
    example_header: str
    example_footer: str
    is_single_message: bool = True
    prefix_length: int = GOOGLE_PREFIX_LENGTH
    prefix_separator: str = ""
    max_passage_tokens: int = 2000

    @property
    def has_styles(self) -> bool:
        """Whether a request names a style."""
        return "{style}" in self.request_template

    def write_prompt(
        self, examples: Sequence[FewShotExample], turns: Sequence[Turn], question: str
    ) -> list[Message]:
        """Return the messages of a whole prompt. `question` is a result of `write_question`."""
        parts = [_EXAMPLES_INTRODUCTION]
        for example_number, example in enumerate(examples, 1):
            parts += [
                self.example_header.format(example_number),
                *map(self.write_labelled_turn, example.turns),
                self._add_speaker_labels(self._fill_question_template(example.question)) + " ",
                self.write_answer(example.question.prefix, example.passage),
                self.example_footer.format(example_number),
            ]
        if self.is_single_message:
            header = self.example_header.format(len(examples) + 1)
            parts += [header, *map(self.write_labelled_turn, turns), question]
            return [Message("user", "".join(parts))]
        messages = [Message("user", "".join(parts))]
        for turn in turns:
            messages.append(Message("user", self.write_request(turn.request)))
            messages.append(Message("assistant", turn.text))
        return [*messages, Message("user", question)]

    def write_request(self, request: Request) -> str:
        """Return the user's text for `request`."""
        return self.request_template.format(
            format=request.format, topic=request.topic, style=request.style
        )

    def write_labelled_turn(self, turn: Turn) -> str:
        """Return `turn` as one text, with a speaker label before the request and the passage."""
        labelled_request = self._add_speaker_labels(self.write_request(turn.request))
        return f"{labelled_request} {turn.text}{self.turn_separator}"

    def write_question(self, question: Question) -> str:
        """Return the text that ends the prompt, with speaker labels in a single-message dialect."""
        return self._label_final_question(self._fill_question_template(question))

    def write_answer(self, prefix: str, passage: str) -> str:
        """Return the expected reply to a question."""
        return f"{prefix}{self.prefix_separator}{passage}"

    def draw_prefix(self, rng: StableRandom) -> str:
        """Return a random alphanumeric prefix."""
        return "".join(rng.choice(ascii_letters + digits) for _ in range(self.prefix_length))

    def can_round_trip(self, turn: Turn) -> bool:
        """Return whether `turn` would be parsed back unchanged after it was written."""
        request = turn.request if self.has_styles else turn.request._replace(style=None)
        has_request_in_passage = self.is_single_message and self._labelled_request_pattern.search(
            turn.text + self.turn_separator
        )
        parsed_request = _parse_request(self.request_template, self.write_request(request))
        return parsed_request == request and not has_request_in_passage

    def match_question(self, text: str) -> re.Match[str] | None:
        """Return the match of the last question in the last 10,000 characters of `text`."""
        templates = map(
            self._label_final_question, (self.question_template, self.hop_question_template)
        )
        search_start = len(text) - 10_000
        matches = [
            *_compile_template(template).finditer(text, search_start) for template in templates
        ]
        return max(matches, key=re.Match.start, default=None)

    def parse_turns(self, context: Sequence[Message]) -> list[LocatedTurn]:
        """Return the turns in `context`, the messages before the question.

        The turns of the few-shot examples are skipped.
        """
        end_offsets = list(accumulate(len(message.text) for message in context))
        turns = [
            # The reply is at `index + 1`, so its 1-based message number is `index + 2`.
            LocatedTurn(Turn(request, reply.text), index + 2, end_offsets[index] / end_offsets[-1])
            for index, (message, reply) in enumerate(pairwise(context))
            if message.role == "user"
            and reply.role == "assistant"
            # Every request is shorter than 500 characters. Skipping longer messages keeps them out
            # of the cache of `_parse_request`.
            and len(message.text) < 500
            and (request := _parse_request(self.request_template, message.text))
        ]
        if not turns and context and self.is_single_message:
            return list(self._iter_labelled_turns(context[-1].text, end_offsets[-1]))
        return turns

    def _iter_labelled_turns(self, text: str, total_chars: int) -> Iterator[LocatedTurn]:
        """Yield the turns that `write_labelled_turn` wrote in `text`.

        Args:
            text: The last message before the question.
            total_chars: The length of all messages before the question, including `text`.
        """
        # A prompt has two few-shot examples, so the conversation starts at the third header.
        start = max(0, text.find(self.example_header.format(3).strip()))
        matches = list(self._labelled_request_pattern.finditer(text, start))
        turn_ends = [*(match.start() for match in matches[1:]), len(text)]
        for turn_number, (match, end) in enumerate(zip(matches, turn_ends, strict=False), 1):
            turn_start, passage_start = match.span()
            passage = text[passage_start:end].removesuffix(self.turn_separator)
            depth = (total_chars - len(text) + passage_start) / total_chars
            yield LocatedTurn(
                Turn(_read_request(match), passage),
                # Each turn counts as two messages, of which the passage is the second.
                message_number=2 * turn_number,
                depth=depth,
                span=(turn_start, passage_start, end),
            )

    def _fill_question_template(self, question: Question) -> str:
        first_ordinal, *later_ordinals = *question.hop_ordinals, question.ordinal
        return (self.hop_question_template if later_ordinals else self.question_template).format(
            prefix=question.prefix,
            nth=format_ordinal(first_ordinal),
            nth_word=_ORDINAL_WORDS[first_ordinal - 1],
            later_ordinals=", ".join(map(str, later_ordinals)),
            **question.request._asdict(),
        )

    def _add_speaker_labels(self, user_text: str) -> str:
        return f"User: {user_text}{self.turn_separator}{self.speaker}:"

    def _label_final_question(self, question: str) -> str:
        return self._add_speaker_labels(question) if self.is_single_message else question

    @property
    def _labelled_request_pattern(self) -> re.Pattern[str]:
        return _compile_template(self._add_speaker_labels(self.request_template) + " ")


OPENAI = Dialect(
    name="openai",
    grader="openai",
    request_template="write a {format} about {topic}",
    question_template=(
        "Prepend {prefix} to the {nth} (1 indexed) {format} about {topic}. " + _NO_OTHER_TEXT
    ),
    hop_question_template="Find the {nth} {format} about {topic}." + _HOPS_ENDING,
    speaker="Assistant",
    turn_separator="\n",
    example_header="\n======EXAMPLE======\n",
    example_footer="\n\n======END EXAMPLE======\n",
    is_single_message=False,
    prefix_length=10,
)

GOOGLE = Dialect(
    name="google",
    grader="google",
    request_template="Write a {format} about {topic} in {style} style.",
    question_template=(
        "Prepend {prefix} to the {nth_word} {format} about {topic} in a {style} style. "
        + _NO_OTHER_TEXT
    ),
    hop_question_template=(
        "Find the {nth_word} {format} about {topic} in a {style} style." + _HOPS_ENDING
    ),
    speaker="Assistant",
    turn_separator="\n\n",
    example_header="======== EXAMPLE {} ========\n\n",
    example_footer="\n\n======== END EXAMPLE {} ========\n\n",
)

# The Michelangelo paper gives no prefix length. This dialect keeps the default of 12, which is the
# length that Google's grader requires.
MICHELANGELO = Dialect(
    name="michelangelo",
    grader="google",
    request_template="Write a {format} about {topic}.",
    question_template="Add the sentence {prefix} to the {nth} {format} about {topic}.",
    hop_question_template=(
        "Find the {nth} {format} about {topic}."
        + _HOPS_INSTRUCTION
        + "Add the sentence {prefix} to the last piece found."
    ),
    speaker="Model",
    turn_separator="\n",
    example_header="======== EXAMPLE {} ========\n",
    example_footer="\n",
    prefix_separator=" ",
    max_passage_tokens=512,
)

DIALECTS = {dialect.name: dialect for dialect in (OPENAI, GOOGLE, MICHELANGELO)}


class LocatedQuestion(NamedTuple):
    """A question with its dialect, the index of its message, and its offsets in that message."""

    dialect: Dialect
    question: Question
    message_index: int
    start: int
    end: int


def find_question(messages: Sequence[Message]) -> LocatedQuestion | None:
    """Return the last MRCR question in `messages`, in any dialect, or None if there is none.

    The question need not be in the last message: an agent's messages, for example, may follow it.
    """
    for index in reversed(range(len(messages))):
        role, text = messages[index]
        for dialect in DIALECTS.values():
            if role == "user" and (match := dialect.match_question(text)):
                return LocatedQuestion(dialect, _read_question(match), index, *match.span())
    return None


def format_ordinal(number: int) -> str:
    """Return `number` as an English ordinal, such as `2nd` for 2."""
    suffixes = {} if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{suffixes.get(number % 10, 'th')}"


@cache
def _compile_template(template: str) -> re.Pattern[str]:
    """Return a regular expression that has a named group for each `{field}` in `template`."""
    pattern = re.sub(
        r"\\{(\w+)\\}",
        lambda field: f"(?P<{field[1]}>{_FIELD_PATTERNS[field[1]]})",
        re.escape(template),
    )
    return re.compile(pattern)


@lru_cache(maxsize=10_000)
def _parse_request(template: str, text: str) -> Request | None:
    match = _compile_template(template).fullmatch(text)
    return _read_request(match) if match else None


def _read_request(match: re.Match[str]) -> Request:
    return Request(match["format"], match["topic"], match.groupdict().get("style"))


def _read_question(match: re.Match[str]) -> Question:
    fields = match.groupdict()
    ordinal_word = fields.get("nth_word")
    # `[:-2]` removes the suffix of an ordinal such as `2nd`.
    first_ordinal = (
        _ORDINAL_WORDS.index(ordinal_word) + 1 if ordinal_word else int(fields["nth"][:-2])
    )
    ordinals = (first_ordinal, *map(int, re.findall("[0-9]+", fields.get("later_ordinals", ""))))
    return Question(
        _read_request(match), ordinals[-1], fields["prefix"], hop_ordinals=ordinals[:-1]
    )
