"""When failed samples stop a run early, and when the run continues."""

import threading
from collections import Counter
from itertools import count, cycle

import pytest
from inspect_ai import eval_retry
from inspect_ai.solver import generate

from inspect_mrcr import conversations, fresh_mrcr
from tests.support.providers import Reply, ScriptedServer, make_error_reply
from tests.support.running import get_outcomes, run_eval

UNAUTHORIZED = make_error_reply("Incorrect API key provided.", 401)
BAD_REQUEST = make_error_reply("Unsupported value for temperature.")


def create_task(sample_count):
    """Return a task of `sample_count` short samples, each with its own conversation."""
    return fresh_mrcr(needles=2, bins="2k", per_cell=sample_count)


@pytest.mark.parametrize(
    "options",
    [{}, {"solver": generate()}, {"fail_on_error": False}],
    ids=["default", "generate", "fail_on_error=False"],
)
def test_run_stops_after_first_concurrent_requests_when_api_key_is_wrong(options):
    with ScriptedServer(lambda call: UNAUTHORIZED).serve() as server:
        log = run_eval(create_task(60), **server.get_eval_options(), max_connections=4, **options)
    assert log.status == "error"
    assert len(server.calls) <= 4  # At most one request for each connection.
    assert "Incorrect API key provided" in log.error.message
    # Apart from the server's message, the package's remediation also mentions the API key.
    assert "API key" in log.error.message.replace("Incorrect API key provided", "")
    if "solver" not in options:
        # `mrcr_solver` delays repeated account errors, so only one sample reports the error.
        messages = [sample.error.message for sample in log.samples if sample.error]
        assert sum("Incorrect" in message for message in messages) == 1


def test_run_stops_and_can_be_retried_when_every_sample_fails():
    with ScriptedServer(lambda call: BAD_REQUEST).serve() as server:
        log = run_eval(create_task(30), **server.get_eval_options())
        # Inspect starts 25 samples concurrently.
        assert len(server.calls) <= 25
        assert "stopped" in log.error.message
        assert "Unsupported value for temperature" in log.error.message
        server.script = lambda call: Reply("Hi")
        (retry_log,) = eval_retry(log)
    # The reply "Hi" resembles no passage, so its outcome is "other".
    assert get_outcomes(retry_log) == ["other"] * 30


@pytest.mark.parametrize(
    ("options", "expected_call_count"),
    [
        ({"fail_on_error": 3}, 6),
        ({"fail_on_error": 0.125}, 4),
        ({"fail_on_error": 3, "continue_on_fail": True}, 16),
        ({}, 16),
    ],
)
def test_intermittent_failures_stop_run_only_at_fail_on_error_limit(options, expected_call_count):
    # Every second call fails. So the third failure is call 6, and the second (0.125 of the 16
    # samples) is call 4. If the run is not stopped, it makes all 16 calls.
    replies = cycle([Reply("Hi"), BAD_REQUEST])
    with ScriptedServer(lambda call: next(replies)).serve() as server:
        log = run_eval(create_task(16), **server.get_eval_options(), max_samples=1, **options)
    assert log.status == "error"
    assert len(server.calls) == expected_call_count


def test_consecutive_failures_do_not_stop_run_while_request_is_pending():
    call_indexes, may_answer_first_call = count(), threading.Event()

    def respond(call):
        """Fail calls 1 to 14, and answer call 0 one second after the last of them."""
        call_index = next(call_indexes)
        if call_index == 14:
            threading.Timer(1, may_answer_first_call.set).start()
        if call_index == 0:
            may_answer_first_call.wait(20)
        return BAD_REQUEST if 1 <= call_index <= 14 else Reply("Hi")

    with ScriptedServer(respond).serve() as server:
        log = run_eval(create_task(20), **server.get_eval_options(), max_connections=15)
    assert get_outcomes(log).count("other") == 6  # All of the 20 samples but the 14 that failed.


def test_context_overflows_do_not_stop_run_when_solver_is_replaced():
    # If overflows counted as failures, the run would stop after 14 of the 15 samples.
    with ScriptedServer(lambda call: Reply(is_overflow=True)).serve() as server:
        log = run_eval(
            create_task(15), **server.get_eval_options(), solver=generate(), max_samples=1
        )
    assert get_outcomes(log) == ["overflow"] * 15


def test_run_continues_when_all_questions_of_one_conversation_fail():
    # Two conversations have 16 questions each. The server rejects the first conversation.
    task = fresh_mrcr(needles=2, bins="8k", per_cell=32, questions=16)
    rejected_preamble = next(conversations(task)).messages[0]["content"]

    def respond(call):
        return BAD_REQUEST if rejected_preamble in call.text else Reply("Hi")

    with ScriptedServer(respond).serve() as server:
        log = run_eval(task, **server.get_eval_options(), max_samples=1, log_realtime=False)
    assert Counter(get_outcomes(log)) == {"other": 16, None: 16}
