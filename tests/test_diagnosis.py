import random

from inspect_mrcr import grade_openai
from inspect_mrcr.diagnosis import GradedReply, diagnose_reply
from inspect_mrcr.prompts.conversation import Message
from inspect_mrcr.prompts.parser import Prompt
from tests.support.synthetic_data import get_row_messages, make_openai_row

ROW = make_openai_row(0, needles=3, ordinal=2)
PREFIX, ANSWER = ROW["random_string_to_prepend"], ROW["answer"]
MESSAGES = [Message(*message) for message in get_row_messages(ROW)]
# The index in `MESSAGES` of each needle, which follows its request. The answer is the second.
NEEDLE_INDICES = [
    index + 1 for index, (_, text) in enumerate(MESSAGES) if text == "write a poem about tides"
]


def diagnose_text(reply, has_conversation=True):
    score = grade_openai(reply, ANSWER, PREFIX)
    is_cut_off = False
    graded_reply = GradedReply(reply, is_cut_off, ANSWER, PREFIX, "openai", score)
    return diagnose_reply(graded_reply, Prompt(MESSAGES).parsed if has_conversation else None)


def format_position(index):
    """Return the message number and depth that an explanation gives for `MESSAGES[index]`."""
    lengths = [len(text) for _, text in MESSAGES[:-1]]
    return f"(message {index + 1}, {sum(lengths[:index]) / sum(lengths):.0%} deep)"


def test_diagnosis_names_both_needles_when_reply_copies_wrong_needle():
    diagnosis = diagnose_text(PREFIX + MESSAGES[NEEDLE_INDICES[2]].text)
    assert diagnosis.outcome == "wrong_needle"
    assert diagnosis.needle_given == 3
    assert diagnosis.explanation == (
        f"Gave the 3rd needle {format_position(NEEDLE_INDICES[2])}. "
        f"Asked for the 2nd of 3 needles {format_position(NEEDLE_INDICES[1])}."
    )


def test_diagnosis_lists_first_differences_when_reply_is_near_copy():
    diagnosis = diagnose_text(ANSWER.replace("it’s", "it's").rstrip())
    offset = ANSWER.index("it’s") - len(PREFIX)
    assert diagnosis.outcome == "imperfect_copy"
    assert f"`'it’s'` became `\"it's\"` at character {offset};" in diagnosis.explanation
    assert "`'  \\n'` became nothing" in diagnosis.explanation


def test_diagnosis_quotes_start_of_reply_when_prefix_is_not_first():
    diagnosis = diagnose_text("\n\n" + ANSWER)
    assert diagnosis.outcome == "missing_prefix"
    assert "starts `'\\n\\n" in diagnosis.explanation


def test_diagnosis_is_short_when_reply_loops():
    diagnosis = diagnose_text(ANSWER + ANSWER.removeprefix(PREFIX) * 700)
    assert diagnosis.outcome == "imperfect_copy"
    assert len(diagnosis.explanation) < 300


def test_diagnosis_compares_only_with_answer_when_conversation_is_unavailable():
    wrong_needle = PREFIX + MESSAGES[NEEDLE_INDICES[0]].text
    assert diagnose_text(ANSWER[:-5], has_conversation=False).outcome == "imperfect_copy"
    assert diagnose_text(wrong_needle, has_conversation=False).outcome == "other"


def test_diagnosis_escapes_backticks_when_reply_contains_markdown():
    # Only the two backticks that enclose the quoted reply remain.
    assert diagnose_text("` ![x](//y) `").explanation.count("`") == 2


def test_diagnosis_finds_copied_passage_when_a_few_words_are_changed():
    rng = random.Random(0)
    expected_outcomes = dict.fromkeys(NEEDLE_INDICES, "wrong_needle")
    expected_outcomes[NEEDLE_INDICES[1]] = "imperfect_copy"
    for _ in range(150):
        # The passages are at the even indexes from 2.
        index = rng.randrange(2, len(MESSAGES), 2)
        copied_words = MESSAGES[index].text.split(" ")
        for _ in range(rng.randint(1, 8)):
            copied_words[rng.randrange(len(copied_words))] = rng.choice(["oops", "", "\n", "`"])
        diagnosis = diagnose_text(PREFIX + " ".join(copied_words))
        assert diagnosis.outcome == expected_outcomes.get(index, "distractor")
        assert format_position(index) in diagnosis.explanation
