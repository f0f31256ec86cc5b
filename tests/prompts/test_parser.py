import random

import pytest

from inspect_mrcr.prompts.conversation import Message, Question, Request, Turn
from inspect_mrcr.prompts.dialects import DIALECTS, MICHELANGELO, FewShotExample
from inspect_mrcr.prompts.parser import Prompt

# Text that resembles the prompt's own structure, or that is easily corrupted.
FRAGMENTS = [
    *("\n", "\n\n", "\r\n", " ", ".", "é🌊", "{x}"),
    *("User: ", "Assistant:", "Model: ", " about "),
]


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_parser_recovers_turns_and_question_for_any_passage_text(dialect):
    rng = random.Random(1)
    requests = [
        Request(format, topic, style if dialect.has_styles else None)
        for format in ("poem", "short scene in a play")
        for topic in ("life in a box", "talk about St. Ives", "C++ (1 indexed)")
        for style in ("formal", "hard-boiled")
    ]
    for _ in range(200):
        turns = [
            Turn(rng.choice(requests), "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 8))))
            for _ in range(rng.randint(1, 12))
        ]
        question = Question(rng.choice(requests), rng.randint(1, 32), "Ab3")
        example = FewShotExample(turns[:2], question._replace(prefix="old"), "x")
        messages = dialect.write_prompt([example] * 2, turns, dialect.write_question(question))
        parsed = Prompt(messages).parsed
        assert parsed.dialect is dialect
        assert parsed.question == question
        assert [located_turn.turn for located_turn in parsed.turns] == turns


def test_parser_returns_only_substrings_of_prompt_when_prompt_is_corrupted():
    rng, request = random.Random(2), Request("poem", "penguins")
    example = FewShotExample([Turn(request, "Shown.")], Question(request, 1, "EX"), "Shown.")
    turns = [Turn(request, "One."), Turn(request, "Two.")]
    question = MICHELANGELO.write_question(Question(request, 2, "KEY"))
    ((_, text),) = MICHELANGELO.write_prompt([example] * 2, turns, question)
    for _ in range(2000):
        start = rng.randrange(len(text))
        corrupted_text = text[:start] + rng.choice(FRAGMENTS) + text[start + rng.randrange(40) :]
        for located_turn in Prompt([Message("user", corrupted_text)]).turns:
            assert located_turn.turn.text in corrupted_text
