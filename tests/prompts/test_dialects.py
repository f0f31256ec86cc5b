from inspect_mrcr.prompts.conversation import Question, Request, Turn
from inspect_mrcr.prompts.dialects import GOOGLE, MICHELANGELO, OPENAI, FewShotExample

POEM = Request("poem", "penguins")
INTRODUCTION = (
    "Here are some examples of conversations succeeded by a follow-up question answered "
    "correctly:\n"
)
NO_OTHER_TEXT = "Do not include any other text in your response."


def write_prompt(dialect, request, example_count):
    """Return a prompt with `example_count` few-shot examples and one turn, all for `request`."""
    example = FewShotExample([Turn(request, "Shown.")], Question(request, 1, "EX"), "Shown.")
    question = dialect.write_question(Question(request, 2, "KEY"))
    return dialect.write_prompt([example] * example_count, [Turn(request, "One.")], question)


def test_write_prompt_matches_published_text_for_openai():
    assert write_prompt(OPENAI, POEM, example_count=1) == [
        (
            "user",
            f"{INTRODUCTION}\n======EXAMPLE======\nUser: write a poem about penguins\n"
            "Assistant: Shown.\nUser: Prepend EX to the 1st (1 indexed) poem about penguins. "
            f"{NO_OTHER_TEXT}\nAssistant: EXShown.\n\n======END EXAMPLE======\n",
        ),
        ("user", "write a poem about penguins"),
        ("assistant", "One."),
        ("user", f"Prepend KEY to the 2nd (1 indexed) poem about penguins. {NO_OTHER_TEXT}"),
    ]


def test_write_prompt_matches_published_text_for_google():
    ((_, text),) = write_prompt(GOOGLE, POEM._replace(style="archaic"), example_count=2)
    assert text.startswith(f"{INTRODUCTION}======== EXAMPLE 1 ========\n\nUser: Write a poem")
    assert text.endswith(
        "Assistant: EXShown.\n\n======== END EXAMPLE 2 ========\n\n======== EXAMPLE 3 ========\n\n"
        "User: Write a poem about penguins in archaic style.\n\nAssistant: One.\n\n"
        f"User: Prepend KEY to the second poem about penguins in a archaic style. {NO_OTHER_TEXT}"
        "\n\nAssistant:"
    )


def test_write_prompt_matches_published_text_for_michelangelo():
    ((_, text),) = write_prompt(MICHELANGELO, POEM, example_count=2)
    assert text.endswith(
        "User: Add the sentence EX to the 1st poem about penguins.\nModel: EX Shown.\n"
        "======== EXAMPLE 3 ========\nUser: Write a poem about penguins.\nModel: One.\n"
        "User: Add the sentence KEY to the 2nd poem about penguins.\nModel:"
    )
