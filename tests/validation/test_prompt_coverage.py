"""`share_sent` and `answer_seen`, for solvers that split, reorder or quote the conversation."""

import json
import random

import pytest
from inspect_ai.model import get_model
from inspect_ai.solver import solver

from inspect_mrcr import fresh_mrcr, openai_mrcr_v2
from inspect_mrcr.validation.prompt_coverage import measure_prompt_coverage
from inspect_mrcr.validation.validator import contains_passage
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import (
    count_call_tokens,
    find_row,
    get_score_metadata,
    get_scores,
    load_passages,
    rescore_log,
    run_eval,
)
from tests.support.synthetic_data import get_row_messages

CHUNK_CHARS = 9000


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("quote", [str, json.dumps, repr, "Assistant: {}\nUser:".format])
def test_coverage_counts_each_passage_once_in_any_order_and_quoting(quote, seed):
    rng = random.Random(seed)
    passages = load_passages(fresh_mrcr(needles=8, bins="64k", per_cell=1, seed=seed))
    sent_passages = rng.choices(passages, k=rng.randrange(2 * len(passages)))
    expected = sum(map(len, set(sent_passages))) / sum(map(len, passages))
    coverage = measure_prompt_coverage(passages, map(quote, sent_passages))
    assert coverage == pytest.approx(expected, abs=0.005)


def test_coverage_distinguishes_passages_of_few_words():
    assert measure_prompt_coverage(["山水，风月。", "花鸟，天地。"], ["请读：花鸟，天地。"]) == 0.5


@pytest.mark.parametrize(
    ("text", "expected"),
    [('Here: Dear "Zoë",\nHi.', True), (r"Dear \"Zo\u00eb\",\nHi.", True), ('Dear "Zoë",', False)],
)
def test_contains_passage_requires_whole_passage(text, expected):
    assert contains_passage(["Hello", text], 'Dear "Zoë",\nHi.\n') == expected


@solver
def send_in_chunks(stride):
    """Send `CHUNK_CHARS` characters at every `stride` characters, then the question alone."""

    async def solve(state, generate):
        text = "\n".join(message.text for message in state.messages[:-1])
        for start in range(0, len(text), stride):
            chunk = text[start : start + CHUNK_CHARS]
            await get_model().generate(f"Take notes on this: {chunk} Thanks.")
        state.messages = state.messages[-1:]
        return await generate(state)

    return solve


@pytest.mark.parametrize(
    ("custom_solver", "share_sent", "answer_seen"),
    [
        (None, 1, True),
        (send_in_chunks(CHUNK_CHARS), 1, False),
        (send_in_chunks(2 * CHUNK_CHARS), pytest.approx(0.5, abs=0.07), False),
    ],
    ids=["one prompt", "all chunks", "every second chunk"],
)
def test_share_sent_covers_all_calls_of_solver(custom_solver, share_sent, answer_seen):
    metadata = get_score_metadata(
        run_eval(fresh_mrcr(needles=8, bins="64k", per_cell=1), solver=custom_solver)
    )
    assert metadata["share_sent"] == share_sent
    assert metadata["answer_seen"] == answer_seen


@solver
def keep_last_messages(message_count):
    """Send only the last `message_count` messages."""

    async def solve(state, generate):
        state.messages = state.messages[-message_count:]
        return await generate(state)

    return solve


def count_passage_chars(messages):
    """Return the total length of the assistant messages."""
    return sum(len(text) for role, text in messages if role == "assistant")


def test_sample_is_scored_with_share_sent_when_solver_drops_messages(data, rows):
    def respond(call):
        return Reply(find_row(call, rows)["answer"], prompt_tokens=count_call_tokens(call))

    with ScriptedServer(respond).serve() as server:
        task = openai_mrcr_v2(data=data)
        log = run_eval(task, **server.get_eval_options(), solver=keep_last_messages(5), limit=1)
    (call,) = server.calls
    (score,) = get_scores(log).values()
    total_chars = count_passage_chars(get_row_messages(find_row(call, rows)))
    expected_fraction = count_passage_chars(call.messages) / total_chars
    assert score.answer == "exact"
    assert score.metadata["share_sent"] == pytest.approx(expected_fraction, abs=0.001)
    # The diagnosis uses the whole conversation, including the messages that were dropped.
    assert score.metadata["chance"] == pytest.approx(0.55, abs=0.06)
    assert "2 needles" in score.explanation
    assert get_scores(rescore_log(log)) == get_scores(log)
