"""`mode=complete`, and the checks that it shares with `mode=likelihood`."""

from functools import partial

import pytest
from inspect_ai.solver import generate

from inspect_mrcr import fresh_mrcr, google_mrcr_v2, michelangelo_mrcr, openai_mrcr_v2
from tests.support.completions import CompletionsServer, format_completion_prompt
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import get_error_message, get_metrics, get_outcomes, run_eval
from tests.support.synthetic_data import get_row_messages, make_google_rows, save_rows


@pytest.mark.parametrize("trailing_text", ["", "\nUser: write a", "\n\n======END EXAMPLE======"])
def test_continuation_is_graded_with_prefix_and_without_later_turns(trailing_text, data, rows):
    continuations = {}
    for row in rows:
        prefix = row["random_string_to_prepend"]
        prompt = format_completion_prompt(get_row_messages(row), prefix)
        continuations[prompt] = row["answer"].removeprefix(prefix) + trailing_text
    with CompletionsServer("vllm", continuations.get).serve() as server:
        log = run_eval(openai_mrcr_v2(data=data, mode="complete"), **server.get_eval_options())
    assert get_outcomes(log) == ["exact"] * 4
    for body in server.bodies:
        assert "\nUser:" in body["stop"]
        assert body["max_tokens"] > 200
    assert log.eval.metadata["mrcr"]["mode"] == "complete"
    assert log.eval.tags == ["unofficial"]


def test_single_message_prompt_is_followed_only_by_space_and_prefix(tmp_path):
    rows = list(make_google_rows(0))
    prefix_length = 12
    continuations = {
        f"{row['queries']} {row['answer'][:prefix_length]}": row["answer"][prefix_length:]
        for row in rows
    }
    task = google_mrcr_v2(2, data=save_rows(tmp_path / "rows.csv", rows), mode="complete")
    with CompletionsServer("vllm", continuations.get).serve() as server:
        assert (
            get_outcomes(run_eval(task, **server.get_eval_options(), max_tokens=999))
            == ["exact"] * 4
        )
    assert {body["max_tokens"] for body in server.bodies} == {999}


@pytest.mark.parametrize(
    "create_task",
    [fresh_mrcr, michelangelo_mrcr, partial(fresh_mrcr, dialect="google")],
    ids=["openai", "michelangelo", "google"],
)
def test_oracle_completes_prompt_in_every_dialect(create_task):
    assert get_metrics(run_eval(create_task(bins="8k", per_cell=2, mode="complete")))["exact"] == 1


@pytest.mark.parametrize(
    ("mode", "outcome", "request_count"),
    [
        ("complete", "overflow", 2),
        ("complete", "truncated", 2),
        ("likelihood", "overflow", 4),
        ("likelihood", "truncated", 8),
    ],
)
def test_plain_text_mode_detects_prompt_longer_than_context_window(
    mode, outcome, request_count, data
):
    with CompletionsServer("vllm", window=4096, truncates=outcome == "truncated").serve() as server:
        log = run_eval(openai_mrcr_v2(data=data, mode=mode), **server.get_eval_options(), limit=2)
    assert log.status == "success"
    assert get_outcomes(log) == [outcome] * 2
    assert get_metrics(log)["coverage"] == 0
    assert "bits_per_byte" not in get_metrics(log)
    # Probes have `max_tokens=16`, and are not counted. Each of the 2 samples sends 1 request in
    # complete mode. In likelihood mode it sends 4, or stops after 2 if the second is rejected.
    assert sum(body["max_tokens"] != 16 for body in server.bodies) == request_count


@pytest.mark.parametrize("mode", ["complete", "likelihood"])
def test_plain_text_mode_fails_before_any_call_with_chat_provider(mode, data):
    with ScriptedServer(lambda call: Reply("Hi")).serve() as server:
        log = run_eval(openai_mrcr_v2(data=data, mode=mode), **server.get_eval_options(), limit=1)
    assert server.calls == []
    assert "openai-api-completions" in get_error_message(log)


@pytest.mark.parametrize("mode", ["complete", "likelihood"])
def test_plain_text_mode_gives_no_score_when_solver_is_replaced(mode, data):
    log = run_eval(openai_mrcr_v2(data=data, mode=mode), solver=generate(), limit=1)
    assert get_outcomes(log) == [None]
    assert f"mode={mode}" in get_error_message(log)
    assert "solver" in get_error_message(log)
