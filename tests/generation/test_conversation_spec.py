import random
from collections import Counter

import pytest

from inspect_mrcr import fresh_mrcr
from inspect_mrcr.errors import ParameterError
from tests.generation.helpers import (
    assert_length_matches_spec,
    count_prompt_tokens,
    create_specs,
    encode_json_lines,
    group_by_conversation,
    parametrize_dialects,
)
from tests.support.synthetic_data import make_passage


@pytest.fixture
def pool_path(tmp_path):
    """A pool file with 15 requests that each have 8 passages."""
    rng, path = random.Random(0), tmp_path / "pool.jsonl"
    records = [
        {"format": format, "topic": topic, "text": make_passage(rng, rng.choice([40, 80, 120]))}
        for format in ("poem", "email", "song")
        for topic in ("tides", "owls", "jam", "rain", "oaks")
        for _ in range(8)
    ]
    path.write_text(encode_json_lines(records))
    return path


def assert_questions_share_conversation(specs):
    """Assert that `specs` are distinct, valid questions about the same text."""
    prompts = [spec.load() for spec in specs]
    prompt_tokens = count_prompt_tokens(prompts[-1])
    contexts, targets, group_requests = set(), set(), set()
    for spec, prompt in zip(specs, prompts, strict=True):
        parsed = prompt.parsed
        assert len(parsed.needles) == spec.cell.needles
        assert spec.answer.endswith(parsed.target_needle.turn.text)
        assert_length_matches_spec(spec, prompt_tokens)
        contexts.add("\0".join(message.text for message in prompt).removesuffix(spec.question))
        targets.add((parsed.question.request, parsed.question.ordinal))
        group_requests.add((spec.group, parsed.question.request))
    assert len(contexts) == 1
    assert len(targets) == len(specs)
    assert len({spec.prefix for spec in specs}) == len(specs)
    # Groups and requests correspond one to one.
    assert len({group for group, _ in group_requests}) == len(group_requests)
    assert len({request for _, request in group_requests}) == len(group_requests)
    assert len(group_requests) >= 2
    passages = [located_turn.turn.text for located_turn in prompts[0].turns]
    assert len(set(passages)) == len(passages)


@parametrize_dialects
def test_questions_are_distinct_and_share_conversation(dialect):
    rng = random.Random(dialect)
    for questions in (2, 16, rng.randrange(3, 16)):
        specs = create_specs(
            dialect,
            needles=rng.choice([1, 2, 3, 8, 13]),
            bins="4k-16k",
            per_cell=questions,
            questions=questions,
            seed=questions,
        )
        for conversation_specs in group_by_conversation(specs):
            assert_questions_share_conversation(conversation_specs)


def test_questions_are_distinct_and_share_conversation_with_pool_file(pool_path):
    specs = create_specs(needles=4, bins="8k", per_cell=24, questions=8, pool=pool_path)
    for conversation_specs in group_by_conversation(specs):
        assert_questions_share_conversation(conversation_specs)


@pytest.mark.parametrize(("needles", "questions"), [(8, 1), (4, 3), (4, 5), (4, 16)])
def test_ordinals_are_equally_frequent_in_cell(needles, questions):
    specs = create_specs(needles=needles, bins="8k", per_cell=40, questions=questions)
    expected = dict.fromkeys(range(1, needles + 1), 40 // needles)
    assert Counter(spec.ordinal for spec in specs) == expected


def test_each_question_has_separate_needle_group_when_conversation_is_long():
    specs = create_specs(bins="512k", per_cell=16, questions=16)
    assert len({spec.group for spec in specs}) == 16


@pytest.mark.parametrize(
    ("needles", "bins", "expected_pattern"),
    [(8, "2k,4k", r"2k bin.* 8 needles.*needles=4 or bins=4k"), (5, "2k", r"2k bin.* 5 needles")],
)
def test_error_suggests_feasible_values_when_bin_is_too_short_for_needles(
    needles, bins, expected_pattern
):
    with pytest.raises(ParameterError, match=expected_pattern):
        fresh_mrcr(needles=needles, bins=bins)


def test_error_suggests_feasible_values_when_bin_is_too_short_for_questions():
    with pytest.raises(ParameterError, match=r"2 needles and 16 questions.*questions=6 or bins=4k"):
        fresh_mrcr(needles=2, bins="2k", per_cell=16, questions=16)
    assert len(create_specs(needles=2, bins="2k", per_cell=16, questions=6)) == 16


def test_error_suggests_fewer_questions_when_pool_is_too_small(pool_path):
    with pytest.raises(ParameterError, match=r"1n-8k.* questions=\d+"):
        fresh_mrcr(needles=1, bins="8k", per_cell=16, questions=15, pool=pool_path)
