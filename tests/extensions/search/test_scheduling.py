"""`usable_at`: which samples the search for the usable context sends, and in which order."""

import re
import threading
import time
from collections import Counter
from types import SimpleNamespace

import anyio
import inspect_ai
import pytest
from inspect_ai.model import get_model

from inspect_mrcr import fresh_mrcr
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.extensions.search import scheduling
from inspect_mrcr.extensions.search.record import SearchRecord
from inspect_mrcr.extensions.search.scheduling import _SearchProgress
from inspect_mrcr.metadata import SampleMetadata
from inspect_mrcr.options import parse_threshold
from tests.support.providers import Reply, ScriptedServer, make_error_reply
from tests.support.running import get_metrics, run_eval


def create_search_task(**overrides):
    """Return a task that by default searches the 2k, 4k and 8k bins with `usable_at=0.8`."""
    defaults = {"usable_at": 0.8, "needles": 2, "bins": "2k,4k,8k", "per_cell": 20}
    return fresh_mrcr(**defaults | overrides)


class LimitedContextServer(ScriptedServer):
    """A model that answers correctly up to its usable context, and wrongly beyond it.

    Attributes:
        usable_contexts: The upper bound of the longest bin that it answers, by needle count.
        failing_calls: The 1-based numbers of the calls that get an HTTP error.
        delay: The response time in seconds.
        requested_samples: The dataset's `Sample` for each call received.
        answered_samples: The same, for each call that got a reply.
        peak_concurrency: The maximum number of calls in progress at once.
    """

    def __init__(self, task, usable_contexts, failing_calls=(), delay=0):
        super().__init__(self._answer_call)
        self.usable_contexts, self.failing_calls, self.delay = usable_contexts, failing_calls, delay
        self.requested_samples, self.answered_samples, self.peak_concurrency = [], [], 0
        self._samples_by_prefix = {sample.metadata["prefix"]: sample for sample in task.dataset}
        self._active_count, self._lock = 0, threading.Lock()

    def _answer_call(self, call):
        """Record `call`, and return its reply."""
        prefix = call.text.rpartition("Prepend ")[2].split()[0]
        sample = self._samples_by_prefix[prefix]
        with self._lock:
            self.requested_samples.append(sample)
            if len(self.requested_samples) in self.failing_calls:
                return make_error_reply("Something broke.")
            self._active_count += 1
            self.peak_concurrency = max(self.peak_concurrency, self._active_count)
        time.sleep(self.delay)
        with self._lock:
            self._active_count -= 1
            self.answered_samples.append(sample)
        is_within_usable_context = (
            get_upper_bound(sample) <= self.usable_contexts[sample.metadata["needles"]]
        )
        return Reply(sample.target if is_within_usable_context else "I lost track.")


def get_upper_bound(sample):
    """Return the upper bound of a sample's bin, in tokens."""
    return 1024 * int(sample.metadata["bin"].removesuffix("k"))


def count_total_tokens(samples):
    """Return the total length of `samples`."""
    return sum(sample.metadata["tokens"] for sample in samples)


def get_search_record(log):
    """Return the `SearchRecord` that `log` stores."""
    return SearchRecord.model_validate(log.results.early_stopping.metadata)


def get_usable_contexts(log):
    """Return the result of each finished search, by needle count."""
    searches = get_search_record(log).searches
    return {search.needles: search.usable_context for search in searches if search.finished}


def test_search_ascends_bins_per_needle_count_and_accounts_for_every_sample(capsys):
    task = create_search_task(needles="1,2")
    with LimitedContextServer(task, {1: 2048, 2: 0}, delay=0.15).serve() as server:
        log = run_eval(task, **server.get_eval_options(), sample_shuffle=True, log_realtime=False)
    assert log.status == "success"
    assert get_usable_contexts(log) == {1: 2048, 2: 0}

    cells = [
        (sample.metadata["needles"], get_upper_bound(sample)) for sample in server.requested_samples
    ]
    assert set(cells) == {(1, 2048), (1, 4096), (2, 2048)}
    one_needle_bounds = [upper_bound for needles, upper_bound in cells if needles == 1]
    assert one_needle_bounds == sorted(one_needle_bounds)
    assert server.peak_concurrency >= 4

    skipped_ids = [stop.id for stop in log.results.early_stopping.early_stops]
    logged_ids = [sample.id for sample in log.samples]
    assert sorted(skipped_ids + logged_ids) == sorted(sample.id for sample in task.dataset)
    sent_tokens = count_total_tokens(server.requested_samples)
    total_tokens = count_total_tokens(task.dataset)
    assert get_search_record(log).tokens_sent == sent_tokens
    assert get_search_record(log).tokens == total_tokens
    assert get_metrics(log) == {
        "1n-usable_context": 2048,
        "2n-usable_context": 0,
        "token_share": sent_tokens / total_tokens,
        "samples_scored": len(server.requested_samples),
    }
    # The notice names the needle count, the usable context and the first bin that failed.
    assert re.search(r"1 needle\b.*\b2k\b.*\b4k\b", capsys.readouterr().err)


def test_epochs_repeat_only_sent_samples_when_max_samples_is_1():
    task = create_search_task(per_cell=10)
    with LimitedContextServer(task, {2: 2048}).serve() as server:
        log = run_eval(
            task, **server.get_eval_options(), epochs=2, max_samples=1, log_realtime=False
        )
    assert get_usable_contexts(log) == {2: 2048}
    calls_per_sample = Counter(sample.id for sample in server.requested_samples)
    # The search sends a first round of 8 samples in each of 2 bins, and each runs for 2 epochs.
    assert list(calls_per_sample.values()) == [2] * 16
    assert get_search_record(log).tokens_sent == count_total_tokens(server.requested_samples)


def test_searches_are_independent_when_two_models_share_task():
    task = create_search_task(bins="2k,4k", per_cell=10)
    models = [get_model("mrcr/oracle"), get_model("mrcr/random-passage")]
    logs = inspect_ai.eval(task, model=models, max_tasks=2, log_realtime=False)
    assert {log.eval.model: get_usable_contexts(log) for log in logs} == {
        "mrcr/oracle": {2: 4096},
        "mrcr/random-passage": {2: 0},
    }


def test_search_sends_no_tokens_for_bins_longer_than_context_window():
    log = run_eval(create_search_task(context_window="2k", per_cell=10), log_realtime=False)
    assert get_usable_contexts(log) == {2: 2048}
    bin_records = get_search_record(log).searches[0].bins
    assert [record.tokens_sent > 0 for record in bin_records] == [True, False, False]


def test_search_finishes_when_failed_sample_is_requeued():
    task = create_search_task(per_cell=10)
    with LimitedContextServer(task, {2: 2048}, failing_calls=[2]).serve() as server:
        log = run_eval(
            task, **server.get_eval_options(), retry_on_error=1, max_samples=2, log_realtime=False
        )
    assert log.status == "success"
    assert get_usable_contexts(log) == {2: 2048}
    assert server.requested_samples[1] in server.answered_samples


def test_eval_retry_resumes_search_without_resending_answered_samples():
    task = create_search_task(per_cell=10)
    with LimitedContextServer(task, {2: 4096}, failing_calls=range(11, 15)).serve() as server:
        failed_log = run_eval(task, **server.get_eval_options(), max_samples=2, log_realtime=False)
        assert failed_log.status == "error"
        assert get_usable_contexts(failed_log) == {}
        assert get_metrics(failed_log)["2n-usable_at_least"] == 2048
        assert max(map(get_upper_bound, server.requested_samples)) == 4096
        (retry_log,) = inspect_ai.eval_retry(failed_log)
    assert retry_log.status == "success"
    assert get_usable_contexts(retry_log) == {2: 4096}
    replies_per_sample = Counter(sample.id for sample in server.answered_samples)
    assert set(replies_per_sample.values()) == {1}


@pytest.mark.parametrize("options", [{"retry_on_error": 1}, {"fail_on_error": False}], ids=str)
def test_run_status_is_error_when_search_is_unfinished(options):
    task = create_search_task(per_cell=4)
    with LimitedContextServer(task, {2: 8192}, failing_calls=range(1, 9)).serve() as server:
        failed_log = run_eval(
            task, **server.get_eval_options(), max_samples=1, log_realtime=False, **options
        )
        assert failed_log.status == "error"
        server.failing_calls = ()
        (retry_log,) = inspect_ai.eval_retry(failed_log)
    assert retry_log.status == "success"
    assert get_usable_contexts(retry_log) == {2: 8192}


def create_progress(samples, running_samples):
    """Return the `_SearchProgress` of a run whose `Run.samples` is `running_samples`."""
    metadata = {sample.id: SampleMetadata.parse(sample.metadata) for sample in samples}
    run = SimpleNamespace(samples=running_samples)
    return _SearchProgress(run, metadata, threshold=0.8, epochs=1)


def test_schedule_sample_does_not_wait_for_samples_that_inspect_has_not_started():
    # The first round has 8 samples, so the ninth sample is the first that has to wait.
    samples = list(create_search_task().dataset)

    async def schedule_ninth_sample_first():
        progress = create_progress(samples, running_samples={})
        with anyio.fail_after(20):
            return await progress.should_send((samples[8].id, 1))

    assert anyio.run(schedule_ninth_sample_first) is True


def test_schedule_sample_waits_beyond_start_timeout_while_awaited_sample_runs(monkeypatch):
    monkeypatch.setattr(scheduling, "_START_TIMEOUT", 0.01)
    samples = list(create_search_task().dataset)

    async def schedule_ninth_sample_while_first_runs():
        running_samples = {"uuid": SimpleNamespace(id=samples[0].id, epoch=1)}
        progress = create_progress(samples, running_samples)
        assert await progress.should_send((samples[0].id, 1))
        with anyio.move_on_after(0.2) as scope:
            await progress.should_send((samples[8].id, 1))
        assert scope.cancelled_caught
        running_samples.clear()
        with anyio.fail_after(20):
            assert await progress.should_send((samples[8].id, 1))

    anyio.run(schedule_ninth_sample_while_first_runs)


def test_search_fails_when_log_samples_is_disabled():
    assert "--no-log-samples" in run_eval(create_search_task(), log_samples=False).error.message


def test_search_fails_when_dataset_is_reordered():
    task = create_search_task()
    task.dataset.shuffle(seed=0)
    message = run_eval(task).error.message
    assert "usable_at" in message
    assert "order" in message


@pytest.mark.parametrize("value", [80, 0, -1, "high", "nan", True, ["0", "8"]])
def test_usable_at_is_rejected_when_not_between_0_and_1(value):
    with pytest.raises(ParameterError, match=r"usable_at=0\.8"):
        create_search_task(usable_at=value)


@pytest.mark.parametrize(("value", "expected"), [("85%", 0.85), (" 0.85", 0.85), (1, 1)])
def test_parse_threshold_accepts_percentage_and_fraction(value, expected):
    assert parse_threshold("usable_at", value) == expected
