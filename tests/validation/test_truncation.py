"""Detection of prompts that the server truncated, without false positives."""

import random

import pytest
from inspect_ai import Epochs
from inspect_ai.agent import AgentSubmit, react
from inspect_ai.solver import generate
from inspect_ai.tool import think

from inspect_mrcr import fresh_mrcr, michelangelo_mrcr, mrcr_solver, openai_mrcr_v2, tokens
from tests.support.inference import (
    InferenceServer,
    answer_correctly,
    count_cl100k_like_tokens,
    count_o200k_tokens,
    find_correct_reply,
    write_chinese_pool,
)
from tests.support.providers import Reply
from tests.support.running import (
    get_metrics,
    get_outcomes,
    get_scores,
    load_prompts,
    rescore_log,
    run_eval,
)


@pytest.mark.parametrize(
    ("server_options", "task_options"),
    [
        (
            {"tokenizer": count_cl100k_like_tokens},
            {"needles": 4, "bins": "8k", "per_cell": 24, "questions": 8},
        ),
        ({}, {"needles": 32, "bins": "4k-32k", "per_cell": 4}),
        ({}, {"needles": 2, "bins": "2k,8k", "per_cell": 8}),
        ({"ratio": 0.74}, {"needles": 2, "bins": "8k", "per_cell": 4, "pool": "chinese"}),
        ({"omits_cached_tokens": True}, {"bins": "8k,32k", "per_cell": 16, "questions": 16}),
    ],
    ids=["questions", "32 needles", "short bins", "efficient tokenizer", "cached tokens omitted"],
)
def test_truncation_is_not_reported_when_prompts_fit(server_options, task_options, tmp_path):
    if "pool" in task_options:
        task_options = {**task_options, "pool": write_chinese_pool(tmp_path / "pool.jsonl")}
    with InferenceServer(**server_options).serve() as server:
        log = run_eval(fresh_mrcr(**task_options), **server.get_eval_options(), log_realtime=False)
    assert get_metrics(log)["mean"] == 1
    assert "fit_unchecked" not in get_metrics(log)


def test_truncation_is_not_reported_when_prompt_is_cached_from_earlier_run():
    with InferenceServer(omits_cached_tokens=True).serve() as server:
        first_log = run_eval(
            fresh_mrcr(needles=2, bins="8k", per_cell=2), **server.get_eval_options()
        )
        second_log = run_eval(
            fresh_mrcr(needles=2, bins="8k", per_cell=2), **server.get_eval_options()
        )
    for score in get_scores(second_log).values():
        _, reported_tokens, _ = score.metadata["token_counts"]
        assert reported_tokens < 200
    assert get_outcomes(first_log) == ["exact"] * 2
    assert get_outcomes(second_log) == ["exact"] * 2


def create_random_task(rng, seed):
    """Return a generated task with a random dialect, size, question count and control."""
    needles, bins = rng.choice([("2", "2k,4k"), ("2,8", "8k"), ("16", "8k,16k"), ("4", "4k,32k")])
    options = {
        "bins": bins,
        "per_cell": rng.randint(1, 4),
        "seed": seed,
        "questions": rng.choice([1, 1, 4]),
        "control": rng.choice(["none", "none", "needles_only", "reshuffled"]),
    }
    dialect = rng.choice(["openai", "google", "michelangelo"])
    if dialect == "michelangelo":
        return michelangelo_mrcr(**options)
    return fresh_mrcr(needles=needles, dialect=dialect, **options)


def choose_solver_and_model(rng):
    """Return a random solver, plain or agentic, and a model that answers correctly under it."""
    if rng.random() < 0.6:
        return rng.choice([None, None, generate()]), answer_correctly

    def think_then_submit(call):
        if call.messages[-1][0] != "tool" and rng.random() < 0.7:
            return Reply(tool=("think", {"thought": "Let me count. " * rng.randrange(200)}))
        return Reply(tool=("submit", {"answer": find_correct_reply(call.messages)}))

    agent = react(tools=[think()], submit=AgentSubmit(answer_only=True))
    return rng.choice([mrcr_solver(agent), agent]), think_then_submit


def create_random_server(rng, model):
    """Return a server with no context limit, and a random tokenizer, template and cache."""
    tokenizers = [count_o200k_tokens, count_cl100k_like_tokens, lambda text: len(text) // 3]
    return InferenceServer(
        tokenizer=rng.choice(tokenizers),
        ratio=rng.uniform(0.7, 1.4),
        tokens_per_message=rng.randint(0, 6),
        tokens_per_prompt=rng.choice([0, 30, 2000]),
        omits_cached_tokens=rng.random() < 0.3,
        model=model,
    )


def choose_eval_options(rng, seed):
    """Return up to five random `eval()` options, none of which may change a score."""
    options = {
        "epochs": Epochs(2, "min"),
        "max_tokens": 4000,
        "system_message": "Be exact.",
        "max_connections": 1,
        "cache": True,
        "time_limit": 120,
        "message_limit": 8,
        "turn_limit": 3,
        "log_model_api": False,
        "retry_on_error": 1,
        "sample_shuffle": seed,
    }
    return dict(rng.sample(sorted(options.items()), rng.randint(0, 5)))


@pytest.mark.parametrize("seed", range(16))
def test_perfect_model_scores_1_with_random_task_server_and_options(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(tmp_path / "inspect-cache"))
    rng = random.Random(seed)
    task = create_random_task(rng, seed)
    solver, model = choose_solver_and_model(rng)
    server = create_random_server(rng, model)
    options = choose_eval_options(rng, seed)
    with server.serve():
        log = run_eval(
            task, **server.get_eval_options(), solver=solver, **options, log_realtime=False
        )
    assert log.status == "success"
    assert get_metrics(log)["mean"] == 1
    assert "fit_unchecked" not in get_metrics(log)


@pytest.mark.parametrize("on_overflow", ["truncate", "drop"])
@pytest.mark.parametrize(
    ("bins", "window", "dialect"),
    [("8k", 6543, "openai"), ("8k", 6543, "google"), ("32k", 28_765, "google")],
)
def test_four_percent_truncation_is_detected_when_tokenizer_counts_more_than_o200k(
    bins, window, dialect, on_overflow
):
    task = fresh_mrcr(needles=2, bins=bins, per_cell=16, dialect=dialect)
    server = InferenceServer(count_cl100k_like_tokens, 1.05, window=window, on_overflow=on_overflow)
    with server.serve():
        log = run_eval(task, **server.get_eval_options(), log_realtime=False)
    scores = get_scores(log)
    lengths_and_outcomes = [
        (server.count_prompt_tokens(prompt), scores[sample_id].answer)
        for sample_id, prompt in load_prompts(task).items()
    ]
    fitting_outcomes = {outcome for length, outcome in lengths_and_outcomes if length <= window}
    overflow_outcomes = {
        outcome for length, outcome in lengths_and_outcomes if 0.96 * length >= window
    }
    assert fitting_outcomes == {"exact"}
    assert overflow_outcomes == {"truncated"}
    assert get_scores(rescore_log(log)) == scores


@pytest.mark.parametrize("bins", ["8k", "64k"])
@pytest.mark.parametrize(("window_fraction", "outcome"), [(0.96, "truncated"), (1, "exact")])
@pytest.mark.parametrize("has_vocabulary", [True, False])
def test_truncation_is_detected_when_run_has_one_sample(
    bins, window_fraction, outcome, has_vocabulary, monkeypatch
):
    if not has_vocabulary:
        monkeypatch.setattr(tokens, "_load_shared_counter", lambda: None)
    task = fresh_mrcr(needles=2, bins=bins, per_cell=1, dialect="google")
    (prompt,) = load_prompts(task).values()
    server = InferenceServer(ratio=1.3)
    server.window = int(window_fraction * server.count_prompt_tokens(prompt))
    with server.serve():
        assert get_outcomes(run_eval(task, **server.get_eval_options())) == [outcome]


def test_truncation_is_detected_when_reply_has_no_finish_reason(data):
    with InferenceServer(window=4096, model=lambda call: Reply("la", stop=None)).serve() as server:
        log = run_eval(openai_mrcr_v2(data=data), **server.get_eval_options(), limit=1)
    assert get_outcomes(log) == ["truncated"]
