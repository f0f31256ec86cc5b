import re
import shutil
from difflib import SequenceMatcher
from functools import cache
from itertools import combinations, islice
from statistics import mean, median

import pytest

from inspect_mrcr.generation.builtin.builtin_pool import (
    STYLES,
    TEMPLATE_DIRECTORY,
    BuiltinPool,
    _TemplateFiles,
)
from inspect_mrcr.prompts.conversation import Request
from inspect_mrcr.stable_random import StableRandom
from tests.generation.helpers import compute_short_hash, count_exact_tokens

# No passage reaches this token limit.
NO_TOKEN_LIMIT = 10_000
POOL = BuiltinPool()


@cache
def draw_groups(request_count, group_size, max_tokens=NO_TOKEN_LIMIT, has_styles=True):
    """Return `group_size` passages for each of `request_count` random requests."""
    rng = StableRandom(request_count, group_size, max_tokens, has_styles)
    requests = POOL.list_requests(has_styles, group_size, max_tokens)
    return [
        list(islice(POOL.iter_passages(rng.choice(requests), rng, max_tokens), group_size))
        for _ in range(request_count)
    ]


def draw_passages(passage_count, max_tokens=NO_TOKEN_LIMIT):
    return [
        passage for (passage,) in draw_groups(passage_count, group_size=1, max_tokens=max_tokens)
    ]


def compute_similarity(first, second):
    return SequenceMatcher(None, first.text, second.text).ratio()


def test_requests_have_style_only_when_has_styles_is_true():
    styled_requests = POOL.list_requests(has_styles=True, min_passages=8, max_tokens=NO_TOKEN_LIMIT)
    unstyled_requests = POOL.list_requests(
        has_styles=False, min_passages=8, max_tokens=NO_TOKEN_LIMIT
    )
    assert {request.style for request in styled_requests} == set(STYLES)
    assert {request._replace(style=None) for request in styled_requests} == set(unstyled_requests)


def test_requests_cover_9_formats_and_40_unambiguous_topics():
    requests = POOL.list_requests(has_styles=False, min_passages=8, max_tokens=NO_TOKEN_LIMIT)
    assert len(set(requests)) == len(requests) == 9 * 40
    assert all(request.topic.islower() for request in requests)
    assert not any(" about " in request.topic for request in requests)


def test_requests_omit_long_formats_when_token_limit_is_low():
    # The expected formats follow from the `@lowest_cap` section of each file in `wording/formats/`.
    def list_requests(max_tokens):
        return POOL.list_requests(has_styles=True, min_passages=8, max_tokens=max_tokens)

    assert {(request.format, request.style) for request in list_requests(max_tokens=80)} == {
        (format_name, style) for format_name in ("riddle", "social media post") for style in STYLES
    }
    assert list_requests(max_tokens=170) == list_requests(max_tokens=NO_TOKEN_LIMIT)
    assert not list_requests(max_tokens=40)


@pytest.mark.parametrize(
    "unlisted_request",
    [Request("short essay", "owls"), Request("riddle", "taxes"), Request("riddle", "owls", "odd")],
)
def test_iter_passages_raises_when_request_is_not_listed(unlisted_request):
    with pytest.raises(ValueError, match=re.escape(str(unlisted_request))):
        next(POOL.iter_passages(unlisted_request, StableRandom(), 80))


def test_passage_is_within_lowest_token_limit_at_which_its_request_is_listed():
    lowest_limits = {}
    for max_tokens in range(50, 171, 5):
        for request in POOL.list_requests(has_styles=True, min_passages=1, max_tokens=max_tokens):
            if request.topic == "owls":
                lowest_limits.setdefault(request, max_tokens)
    for request, max_tokens in lowest_limits.items():
        passage = next(POOL.iter_passages(request, StableRandom(request), max_tokens))
        assert count_exact_tokens(passage.text) <= max_tokens


@pytest.mark.parametrize("max_tokens", [80, 170, 300, NO_TOKEN_LIMIT])
def test_passage_length_is_between_minimum_and_token_limit(max_tokens):
    for passage in draw_passages(500, max_tokens):
        # The pool's minimum is 50 tokens by its own count, which may differ from tiktoken's by one.
        assert 49 <= count_exact_tokens(passage.text) <= min(max_tokens, 800)
        assert len(passage.text) > 200


def test_median_passage_length_is_close_to_published_data():
    assert 350 <= median(passage.tokens for passage in draw_passages(2000)) <= 420


def test_passage_token_counts_are_within_1_percent_of_tiktoken():
    """If this fails after a template file was edited, run `python -m scripts.long_pieces`."""
    for group in draw_groups(request_count=100, group_size=10):
        expected = sum(count_exact_tokens(passage.text) for passage in group)
        assert sum(passage.tokens for passage in group) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("has_styles", [True, False])
@pytest.mark.parametrize("max_tokens", [170, 300, NO_TOKEN_LIMIT])
def test_passage_similarity_is_low_for_same_request(max_tokens, has_styles):
    pairs = draw_groups(100, group_size=2, max_tokens=max_tokens, has_styles=has_styles)
    assert mean(compute_similarity(*pair) for pair in pairs) <= 0.10


def test_passage_similarity_is_low_for_different_requests():
    passages = draw_passages(500)
    assert mean(map(compute_similarity, passages[:100], passages[100:200], strict=True)) <= 0.04


@pytest.mark.parametrize("format_name", ["riddle", "social media post", "poem"])
def test_32_passages_for_one_request_are_dissimilar_when_format_is_short(format_name):
    passages = POOL.iter_passages(
        Request(format_name, "owls", "formal"), StableRandom(), NO_TOKEN_LIMIT
    )
    word_sets = [set(passage.text.split()) for passage in islice(passages, 32)]
    for first, second in combinations(word_sets, 2):
        assert len(first & second) < 0.75 * len(first | second)


def test_passages_have_at_most_10_duplicates_in_8_million_tokens():
    passages = [*group for group in draw_groups(request_count=260, group_size=100)]
    assert sum(passage.tokens for passage in passages) > 8_000_000
    assert len(passages) - len(set(passages)) <= 10


def test_passages_have_no_markup_or_punctuation_errors():
    error_pattern = re.compile(
        r"[][{}<>|@~\0\t]|::|  | \n|\n |\n\n\n| [,.;:?!]|[,.;:?!][,.]|\b[Aa] [aeio](?!ne|nce)"
        r"|^(User:|Assistant:|Model:|=====)|\A\s|\s\Z|[a-z]{2}[.?!] [a-z]{3}",
        re.MULTILINE,
    )
    for passage in draw_passages(2000):
        assert not error_pattern.search(passage.text), passage.text


def test_riddle_clues_do_not_contain_their_answer():
    for banks in _TemplateFiles(TEMPLATE_DIRECTORY).topics.values():
        # The bank `one` holds the answer to the topic's riddles.
        answer = banks["one"][0].split()[-1].strip("}")
        assert not re.search(rf"\b{answer}s?\b", " ".join(banks["clue"]), re.IGNORECASE)


def test_passage_has_no_duplicate_sentence():
    for passage in draw_passages(2000):
        sentences = re.split(r"(?<=[.?!])\s+|\n", passage.text)
        long_sentences = [sentence for sentence in sentences if len(sentence) > 20]
        assert len(set(long_sentences)) == len(long_sentences), passage.text


def test_passages_match_released_bytes_for_same_seed():
    """If only the second assertion fails, the code changed: increment `_RENDERER_VERSION`."""
    assert POOL.fingerprint == "734e127ec58a"
    assert compute_short_hash(draw_passages(500)) == "b08ef04b47ee"


def test_fingerprint_is_unchanged_when_line_endings_change(tmp_path):
    directory = shutil.copytree(TEMPLATE_DIRECTORY, tmp_path / "templates")
    for path in directory.rglob("*.txt"):
        path.write_bytes(b"\r\n".join(path.read_bytes().splitlines()))
    assert _TemplateFiles(directory).fingerprint == POOL.fingerprint


def test_fingerprint_changes_when_entry_is_added(tmp_path):
    directory = shutil.copytree(TEMPLATE_DIRECTORY, tmp_path / "templates")
    with (directory / "topics" / "owls.txt").open("a") as file:
        file.write("\n@detail\na feather\n")
    assert _TemplateFiles(directory).fingerprint != POOL.fingerprint
