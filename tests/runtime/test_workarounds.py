"""Release of finished samples' memory, without changes to the garbage collector's settings."""

import gc
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import anyio
from inspect_ai.solver import solver

from inspect_mrcr import fresh_mrcr
from inspect_mrcr.runtime import hook
from tests.support.running import run_eval


@solver
def generate_after_callback(callback):
    """Call `callback` with the sample's state, and then generate."""

    async def solve(state, generate):
        callback(state)
        return await generate(state)

    return solve


def get_gc_settings():
    """Return the garbage collector's thresholds and its number of frozen objects."""
    return gc.get_threshold(), gc.get_freeze_count()


def test_gc_settings_are_unchanged_during_run():
    initial_settings, settings_during_run = get_gc_settings(), []
    recorder = generate_after_callback(lambda state: settings_during_run.append(get_gc_settings()))
    run_eval(fresh_mrcr(needles=2, bins="2k", per_cell=1), solver=recorder)
    assert settings_during_run == [initial_settings]


def measure_peak_retained_samples():
    """Run eight samples in sequence; return the peak number of finished ones still in memory."""
    hook._TOKENS_BETWEEN_COLLECTIONS = 1  # Free memory after every sample.
    state_references, retained_counts = [], []

    def record_retained_count(state):
        retained_counts.append(sum(reference() is not None for reference in state_references))
        state_references.append(weakref.ref(state))
        # Leave a cancelled timer, as an HTTP client's timeout does. asyncio retains it, and the
        # sample's context with it, while any earlier timer is pending.
        with anyio.move_on_after(600):
            pass

    task = fresh_mrcr(needles=2, bins="2k", per_cell=8, dialect="google")
    run_eval(task, solver=generate_after_callback(record_retained_count), max_samples=1)
    return max(retained_counts)


def test_finished_samples_are_freed_when_cancelled_timers_reference_them():
    # A new process is needed, because `eval_retry` in any earlier test makes nest_asyncio replace
    # this process's event loop.
    with ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as executor:
        # If no sample were freed, the last sample would find all seven earlier ones in memory.
        assert executor.submit(measure_peak_retained_samples).result() <= 2
