"""The limit on tokens in flight, and the cache warm-up request of a shared conversation."""

import threading
import time
from itertools import count

import anyio
import inspect_ai
import pytest
from inspect_ai.model import ModelOutput, ModelUsage, get_model

from inspect_mrcr import ParameterError, fresh_mrcr, openai_mrcr_v2
from tests.support.billing import CACHE_READ_PRICE, CACHE_WRITE_PRICE, Ledger
from tests.support.providers import Reply, ScriptedServer, make_error_reply
from tests.support.running import create_shared_task, find_row, get_metrics, get_outcomes, run_eval
from tests.support.synthetic_data import make_openai_row, save_rows

BUDGET_VARIABLE = "INSPECT_MRCR_TOKENS_IN_FLIGHT"


class ConcurrencyMeter:
    """A server script that records the peak number of concurrent requests.

    It blocks each request until the peak reaches `target_count`, or for `timeout` seconds.
    """

    def __init__(self, target_count, timeout):
        self.peak_count = 0
        self._target_count, self._timeout = target_count, timeout
        self._active_count, self._condition = 0, threading.Condition()

    def __call__(self, call):
        with self._condition:
            self._active_count += 1
            self.peak_count = max(self.peak_count, self._active_count)
            self._condition.notify_all()
            self._condition.wait_for(lambda: self.peak_count >= self._target_count, self._timeout)
            self._active_count -= 1
        return Reply("Hi")


def get_local_model(name, server):
    """Return a model called `name` that sends its requests to `server`."""
    return get_model(f"openai-api/local/{name}", base_url=f"{server.url}/v1")


def test_next_sample_warms_cache_when_first_request_fails(tmp_path):
    task, rows = create_shared_task(tmp_path, groups=5)
    call_indexes = count()

    def fail_first_call(call):
        if next(call_indexes) == 0:
            return make_error_reply("No.")
        return Reply(find_row(call, rows)["answer"])

    with ScriptedServer(fail_first_call, Ledger("anthropic")).serve() as server:
        log = run_eval(task, **server.get_eval_options("anthropic"))
    # Five groups of two needles give ten samples. The first fails, so two requests write the
    # conversation to the cache and eight read it. The margin of 0.01 is for the questions.
    assert get_outcomes(log).count("exact") == 9
    assert server.ledger.cost_ratio < (2 * CACHE_WRITE_PRICE + 8 * CACHE_READ_PRICE) / 10 + 0.01


def test_waiting_samples_are_sent_when_first_request_exceeds_warmup_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("inspect_mrcr.runtime.token_limiter.get_warmup_timeout", lambda tokens: 0.2)
    task, rows = create_shared_task(tmp_path)
    call_indexes, all_calls_received = count(), threading.Event()

    def block_first_call(call):
        call_index = next(call_indexes)
        if call_index == 3:  # The last of the task's four samples.
            all_calls_received.set()
        if call_index == 0 and not all_calls_received.wait(60):
            return Reply("The other samples were not sent.")
        return Reply(find_row(call, rows)["answer"])

    with ScriptedServer(block_first_call).serve() as server:
        assert get_outcomes(run_eval(task, **server.get_eval_options())) == ["exact"] * 4


# Each row has about 5,500 tokens, so a budget of 18k holds three. One sample is always admitted,
# even if it exceeds the budget. An empty value selects the default budget, which holds all rows.
@pytest.mark.parametrize(
    ("budget", "options", "expected_peak"),
    [
        ("18k", {}, 3),
        ("1k", {}, 1),
        ("", {"max_connections": 30}, 30),
        ("", {"max_samples": 2}, 2),
        ("18k", {"time_limit": 600}, 3),
        ("18k", {"log_samples": False}, 3),
    ],
)
def test_concurrency_is_limited_by_token_budget_and_eval_options(
    budget, options, expected_peak, tmp_path, monkeypatch
):
    monkeypatch.setenv(BUDGET_VARIABLE, budget)
    sample_count = max(expected_peak, 6)
    data = save_rows(tmp_path / "rows.parquet", map(make_openai_row, range(sample_count)))
    # If the samples cannot all run at once, every request waits for the timeout, so it is short.
    meter = ConcurrencyMeter(sample_count, timeout=20 if expected_peak == sample_count else 0.4)
    with ScriptedServer(meter).serve() as server:
        log = run_eval(openai_mrcr_v2(data=data), **server.get_eval_options(), **options)
    assert log.status == "success"
    assert meter.peak_count == expected_peak


def test_token_budget_is_ignored_in_batch_mode(tmp_path, monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "1k")
    task, rows = create_shared_task(tmp_path)
    pending_requests = []

    async def wait_for_full_batch(*request):
        pending_requests.append(request)
        with anyio.fail_after(5):
            while len(pending_requests) < len(rows):
                await anyio.sleep(0.01)
        return ModelOutput.from_content("model", "Hi").model_copy(update={"usage": ModelUsage()})

    log = run_eval(task, get_model("mockllm/model", custom_outputs=wait_for_full_batch), batch=True)
    assert get_outcomes(log) == ["other"] * 4


def test_tokens_are_released_when_sample_fails_or_is_retried(data, monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "1k")
    with ScriptedServer(lambda call: make_error_reply("No.")).serve() as server:
        log = run_eval(openai_mrcr_v2(data=data), **server.get_eval_options(), retry_on_error=1)
    assert log.status == "error"
    assert len(server.calls) == 8  # Two attempts at each of the four rows in `data`.


@pytest.mark.parametrize(
    "options", [{"time_limit": 2}, {"working_limit": 2, "log_samples": False}], ids=str
)
def test_wait_for_token_budget_does_not_count_against_time_limits(options, data, rows, monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "1k")

    # The four samples run one at a time, so the last one waits 2.7 seconds: over the limit of 2.
    def respond_slowly(call):
        time.sleep(0.9)
        return Reply(find_row(call, rows)["answer"])

    with ScriptedServer(respond_slowly).serve() as server:
        log = run_eval(openai_mrcr_v2(data=data), **server.get_eval_options(), **options)
    assert log.status == "success"
    assert get_metrics(log)["mean"] == 1


def test_token_budget_is_shared_by_runs_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "24k")
    data = save_rows(tmp_path / "rows.parquet", map(make_openai_row, range(8)))
    meter, call_indexes = ConcurrencyMeter(target_count=8, timeout=0.4), count()

    def respond(call):
        # The first run can use the whole budget before the second starts, so skip the first calls.
        return Reply("Hi") if next(call_indexes) < 6 else meter(call)

    with ScriptedServer(respond).serve() as server:
        models = [get_local_model("first", server), get_local_model("second", server)]
        inspect_ai.eval(openai_mrcr_v2(data=data), model=models)
    # The budget holds four samples, two for each run. With a budget each, the peak would be eight.
    assert 2 < meter.peak_count <= 4


def test_stalled_model_does_not_starve_other_model_of_token_budget(monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "4k")
    other_run_finished, call_numbers = threading.Event(), count(1)

    def respond_after_other_run(call):
        return Reply("Hi") if other_run_finished.wait(10) else make_error_reply("Starved.")

    def respond_immediately(call):
        if next(call_numbers) == 8:  # The last of the run's eight samples.
            other_run_finished.set()
        return Reply("Hi")

    with (
        ScriptedServer(respond_after_other_run).serve() as stalled_server,
        ScriptedServer(respond_immediately).serve() as fast_server,
    ):
        models = [get_local_model("stalled", stalled_server), get_local_model("fast", fast_server)]
        logs = inspect_ai.eval(fresh_mrcr(needles=2, bins="2k", per_cell=8), model=models)
    assert [log.status for log in logs] == ["success"] * 2


def test_task_construction_fails_when_token_budget_is_not_a_number(data, monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "plenty")
    with pytest.raises(ParameterError, match=f"{BUDGET_VARIABLE}=plenty"):
        openai_mrcr_v2(data=data)
