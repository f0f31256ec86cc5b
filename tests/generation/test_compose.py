import random
from collections import Counter, defaultdict
from difflib import SequenceMatcher
from statistics import fmean, stdev

import pytest

from inspect_mrcr import audit
from inspect_mrcr.prompts.conversation import Message
from inspect_mrcr.prompts.parser import Prompt
from inspect_mrcr.samples import read_task_samples
from tests.generation.helpers import (
    assert_length_matches_spec,
    compute_short_hash,
    count_prompt_tokens,
    create_specs,
    create_task,
    group_by_conversation,
    parametrize_dialects,
)
from tests.support.running import get_metrics, run_eval


@parametrize_dialects
def test_conversation_passes_audit_and_has_length_within_its_bin(dialect):
    rng = random.Random(dialect)
    for needles in (1, 32, *rng.sample(range(2, 32), 4)):
        task = create_task(dialect, needles, bins="4k-32k", per_cell=4, seed=rng.randrange(10**6))
        assert audit(task).faults == []
        for spec in read_task_samples(task).specs:
            assert_length_matches_spec(spec, count_prompt_tokens(spec.load()))


@pytest.mark.parametrize(
    ("dialect", "needles", "bins"),
    [
        ("openai", "1,4", "2k"),
        ("google", "2,3", "2k"),
        ("michelangelo", 2, "2k"),
        ("openai", "2,8,15", "4k"),
        ("google", "2,14", "4k"),
        ("michelangelo", 2, "4k"),
    ],
)
def test_conversation_contains_all_needles_when_bin_is_short(dialect, needles, bins):
    for spec in create_specs(dialect, needles=needles, bins=bins, per_cell=20):
        prompt = spec.load()
        assert_length_matches_spec(spec, count_prompt_tokens(prompt), tolerance=0.08)
        assert len(prompt.parsed.needles) == spec.cell.needles
        assert spec.answer.endswith(prompt.parsed.target_needle.turn.text)


def test_conversation_has_no_duplicate_passage_in_longest_bin():
    (spec,) = create_specs(bins="8m", per_cell=1)
    prompt = spec.load()
    passages = [text for role, text in prompt if role == "assistant"]
    assert len(set(passages)) == len(passages)
    # These are the bounds of the 8m bin.
    assert 2**22 < count_prompt_tokens(prompt) <= 2**23


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [("openai", "091bb5800528"), ("google", "f4a14f2b6b10"), ("michelangelo", "a32152cdd7b6")],
)
def test_conversation_matches_released_bytes_for_same_seed(dialect, expected):
    """If the hash changes but the pool's fingerprint does not, increment `GENERATOR_VERSION`."""
    specs = create_specs(dialect, bins="8k,64k", per_cell=3, seed=7)
    assert compute_short_hash([[*map(tuple, spec.load())] for spec in specs]) == expected


def test_conversation_matches_released_bytes_with_several_questions():
    """If the hash changes but the pool's fingerprint does not, increment `GENERATOR_VERSION`."""
    specs = create_specs(needles=2, bins="2k,32k", per_cell=5, questions=4, seed=7)
    content = [[spec.id, *map(tuple, spec.load())] for spec in specs]
    assert compute_short_hash(content) == "4f6b8e4b9db2"


@parametrize_dialects
def test_needles_are_not_identifiable_by_count_position_or_length(dialect):
    positions, length_ratios = [], []
    for spec in create_specs(dialect, needles=4, bins="8k,32k", per_cell=60):
        parsed = spec.load().parsed
        turns, needles, needle_request = parsed.turns, parsed.needles, parsed.question.request
        request_counts = Counter(located_turn.turn.request for located_turn in turns)
        # At least one other request occurs as often as the needles' request.
        assert list(request_counts.values()).count(len(needles)) >= 2
        differing_fields = [
            {
                name
                for name in request._fields
                if getattr(request, name) != getattr(needle_request, name)
            }
            for request in request_counts
        ]
        assert {"format"} in differing_fields
        assert {"topic"} in differing_fields
        positions += [(turns.index(needle) + 0.5) / len(turns) for needle in needles]
        mean_length = fmean(len(located_turn.turn.text) for located_turn in turns)
        length_ratios.append(fmean(len(needle.turn.text) for needle in needles) / mean_length)
    # With uniform positions, each quarter of the conversation has about 25% of the needles.
    quartile_counts = Counter(int(4 * position) for position in positions)
    for quartile in range(4):
        assert 0.17 < quartile_counts[quartile] / len(positions) < 0.33
    assert fmean(length_ratios) == pytest.approx(1, abs=0.1)


def test_needle_positions_are_uniform_for_each_of_several_questions():
    positions = defaultdict(list)
    for specs in group_by_conversation(
        create_specs(needles=2, bins="8k", per_cell=240, questions=4)
    ):
        passages = [located_turn.turn.text for located_turn in specs[0].load().turns]
        for question_index, spec in enumerate(specs):
            turn_index = passages.index(spec.answer.removeprefix(spec.prefix))
            positions[question_index, spec.ordinal].append((turn_index + 0.5) / len(passages))
    # The smaller and the larger of two uniform random numbers have the means 1/3 and 2/3.
    for (_, ordinal), question_positions in positions.items():
        assert fmean(question_positions) == pytest.approx(ordinal / 3, abs=0.1)


def test_few_shot_examples_have_correct_answers():
    for spec in create_specs("google", bins="8k", per_cell=20):
        for example in spec.load()[0].text.split("\n\n======== END EXAMPLE")[:2]:
            example_prompt, label, answer = example.rpartition("Assistant:")
            parsed = Prompt([Message("user", example_prompt + label)]).parsed
            assert answer == f" {parsed.question.prefix}{parsed.target_needle.turn.text}"


@pytest.mark.parametrize(("needles", "published_chance"), [(2, 0.51), (4, 0.27), (8, 0.15)])
def test_random_needle_baseline_scores_predicted_and_published_chance_rate(
    needles, published_chance
):
    task = create_task("google", needles, bins="8k", per_cell=120)
    needle_pairs = (spec.load().parsed.needles[:2] for spec in read_task_samples(task).specs)
    similarity = fmean(
        SequenceMatcher(None, first.turn.text, second.turn.text).ratio()
        for first, second in needle_pairs
    )
    # A random needle is the target with probability 1 / needles, and then scores 1. Any other
    # needle scores its similarity to the target.
    expected = 1 / needles + (1 - 1 / needles) * similarity
    log = run_eval(task, "mrcr/random-needle", log_realtime=False)
    scores = [sample.scores["mrcr"] for sample in log.samples]
    standard_error = stdev(score.value["match_ratio"] for score in scores) / 120**0.5
    assert get_metrics(log)["mean"] == pytest.approx(expected, abs=3 * standard_error)
    assert fmean(score.metadata["chance"] for score in scores) == pytest.approx(expected, abs=0.02)
    assert expected == pytest.approx(published_chance, abs=0.07)


@pytest.mark.parametrize("dialect", ["openai", "google"])
@pytest.mark.parametrize("questions", [1, 4])
def test_compose_needles_equals_whole_prompt_without_distractors(dialect, questions):
    specs = create_specs(dialect, needles="2,8", bins="8k,32k", per_cell=4, questions=questions)
    for spec in specs:
        expected = spec.load().filter_turns(needles=True, distractors=False)
        assert spec.source.load_needles(spec.question) == expected
