"""`mode=likelihood`, through Inspect's completions provider."""

import math
from pathlib import Path

import pytest

from inspect_mrcr import fresh_mrcr, openai_mrcr_v2, read_results, render
from inspect_mrcr.errors import ParameterError
from tests.support.completions import (
    CompletionsServer,
    compute_toy_logprobs,
    format_completion_prompt,
)
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import (
    get_error_message,
    get_metrics,
    get_outcomes,
    rescore_log,
    run_eval,
)
from tests.support.synthetic_data import get_row_messages, make_openai_row, save_rows


def get_target_passage(row):
    """Return a row's answer without its prefix."""
    return row["answer"].removeprefix(row["random_string_to_prepend"])


def compute_expected_loss(row, keep_turn):
    """Return the toy model's loss on the target passage in nats, without using the package.

    The prompt has only the turns for whose request `keep_turn` returns true.
    """
    preamble, *turn_messages, question = get_row_messages(row)
    messages = [preamble]
    for request, passage in zip(turn_messages[::2], turn_messages[1::2], strict=True):
        if keep_turn(request[1]):
            messages += [request, passage]
    prompt = format_completion_prompt([*messages, question], row["random_string_to_prepend"])
    prompt_length = len(compute_toy_logprobs(prompt))
    passage_tokens = compute_toy_logprobs(prompt + get_target_passage(row))[prompt_length:]
    return -sum(logprob for _, _, logprob in passage_tokens)


@pytest.mark.parametrize("protocol", ["vllm", "sglang", "bos"])
def test_bits_per_byte_recovery_and_choice_match_their_definitions(protocol, data, rows):
    full_loss = sum(compute_expected_loss(row, lambda request: True) for row in rows)
    needles_loss = sum(
        compute_expected_loss(row, lambda request: "tides" in request) for row in rows
    )
    question_loss = sum(compute_expected_loss(row, lambda request: False) for row in rows)
    passage_bytes = sum(len(get_target_passage(row).encode()) for row in rows)
    recovery = (question_loss - full_loss) / (question_loss - needles_loss)

    with CompletionsServer(protocol).serve() as server:
        log = run_eval(openai_mrcr_v2(data=data, mode="likelihood"), **server.get_eval_options())
    for metrics in (get_metrics(log), get_metrics(rescore_log(log))):
        assert metrics["bits_per_byte"] == pytest.approx(full_loss / math.log(2) / passage_bytes)
        assert metrics["2n-8k-recovery"] == pytest.approx(recovery)
        assert metrics["2n-8k-recovery-ci_low"] < recovery < metrics["2n-8k-recovery-ci_high"]
        # Each needle starts with a quotation mark and a distinct word. After the prefix, neither
        # repeats a 4-gram, so both needles are equally likely.
        assert metrics["choice"] == pytest.approx(0.5)
    # Each of the 4 samples sends 3 versions of the prompt, and 1 request for its other needle.
    assert len(server.bodies) == 16
    assert {body["max_tokens"] for body in server.bodies} == {1}
    assert ("prompt_logprobs" in server.bodies[-1]) == (protocol == "vllm")
    assert ("echo" in server.bodies[-1]) == (protocol != "vllm")


@pytest.mark.parametrize(
    ("protocol", "remediation"), [("llama.cpp", "vLLM"), ("no bos", "add_bos_token")]
)
def test_sample_fails_at_first_request_when_logprobs_are_missing_or_shifted(
    protocol, remediation, data
):
    with CompletionsServer(protocol).serve() as server:
        log = run_eval(openai_mrcr_v2(data=data, mode="likelihood"), **server.get_eval_options())
    assert log.status == "error"
    assert get_outcomes(log) == [None] * 4
    assert len(server.bodies) == 4
    assert remediation in get_error_message(log)


def test_sample_fails_before_any_request_when_prefix_ends_in_non_ascii_character(tmp_path):
    row = make_openai_row(0, pairs=6)
    old_prefix = row["random_string_to_prepend"]
    new_prefix = f"{old_prefix[:-1]}é"
    for column in ("prompt", "answer", "random_string_to_prepend"):
        row[column] = row[column].replace(old_prefix, new_prefix)
    task = openai_mrcr_v2(data=save_rows(tmp_path / "rows.parquet", [row]), mode="likelihood")
    with CompletionsServer("vllm").serve() as server:
        log = run_eval(task, **server.get_eval_options())
    assert server.bodies == []
    assert get_outcomes(log) == [None]
    assert new_prefix in get_error_message(log)


def test_sample_fails_when_token_limit_interrupts_measurement(data):
    task = openai_mrcr_v2(data=data, mode="likelihood")
    with CompletionsServer("vllm").serve() as server:
        log = run_eval(task, **server.get_eval_options(), limit=1, token_limit=3000)
    assert get_outcomes(log) == [None]
    assert "limit" in get_error_message(log)


def test_choice_is_normalised_probability_of_target_needle_opening(data, rows, monkeypatch):
    def compute_logprobs(text):
        """Give each token of the target passage -1, and each token of another needle -2."""
        logprob = -1.0 if any(text.endswith(row["answer"]) for row in rows) else -2.0
        return [(token_id, token, logprob) for token_id, token, _ in compute_toy_logprobs(text)]

    monkeypatch.setattr("tests.support.completions.compute_toy_logprobs", compute_logprobs)
    with CompletionsServer("vllm").serve() as server:
        log = run_eval(
            openai_mrcr_v2(data=data, mode="likelihood"), **server.get_eval_options(), limit=2
        )
    # Each opening has two tokens, so the log-probabilities differ by 2.
    assert get_metrics(log)["choice"] == pytest.approx(1 / (1 + math.exp(-2)))


def test_choice_is_omitted_and_conversation_is_sent_once_with_four_needles():
    task = fresh_mrcr(needles=4, bins="32k", per_cell=2, mode="likelihood")
    with CompletionsServer("vllm").serve() as server:
        log = run_eval(task, **server.get_eval_options(), epochs=2)
    # The whole conversation is sent once for each of 2 samples in each of 2 epochs.
    assert sum(len(body["prompt"]) > 50_000 for body in server.bodies) == 4
    for metrics in (get_metrics(log), get_metrics(rescore_log(log))):
        assert "4n-32k-recovery" in metrics
        assert not any("choice" in name for name in metrics)
    report_lines = render(read_results(log.location)).lower().splitlines()
    assert any("choice" in line and "4n-32k" in line for line in report_lines)


def test_likelihood_log_is_at_most_a_tenth_larger_than_chat_log(tmp_path):
    data = save_rows(tmp_path / "rows.parquet", [make_openai_row(0, pairs=200)])
    with CompletionsServer("vllm").serve() as server:
        likelihood_log = run_eval(
            openai_mrcr_v2(data=data, mode="likelihood"), **server.get_eval_options()
        )
    with ScriptedServer(lambda call: Reply("Hi")).serve() as server:
        chat_log = run_eval(openai_mrcr_v2(data=data), **server.get_eval_options())
    # The compressed sizes vary by about 1% between runs.
    chat_bytes = Path(chat_log.location).stat().st_size
    assert Path(likelihood_log.location).stat().st_size < 1.1 * chat_bytes


@pytest.mark.parametrize(("name", "value"), [("tools", "code"), ("usable_at", 0.8)])
def test_likelihood_mode_rejects_incompatible_parameter(name, value):
    with pytest.raises(ParameterError, match=f"{name}={value}.*mode=likelihood"):
        fresh_mrcr(mode="likelihood", **{name: value})


def test_output_cache_is_not_shared_between_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(tmp_path / "inspect-cache"))
    for _ in range(2):
        with CompletionsServer("vllm").serve() as server:
            run_eval(
                fresh_mrcr(needles=2, bins="2k", per_cell=1, mode="likelihood"),
                **server.get_eval_options(),
                cache=True,
            )
        # Each server gets the 3 versions of the prompt, and the request for the other needle.
        assert len(server.bodies) == 4
