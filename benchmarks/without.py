"""Runs `inspect` with one optimisation disabled, to measure what that optimisation saves.

Usage: python -m benchmarks.without OPTIMISATION eval TASK ...
"""

import gc
import math
import sys
from importlib.metadata import entry_points

from inspect_mrcr.runtime import hook
from inspect_mrcr.runtime.run import Run


class RunWithoutDeferral(Run):
    """A run whose setup step always puts the conversation in the state."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.defers_messages = False


async def collect_garbage_only(collect_garbage: bool) -> None:
    """Run the garbage collector without first discarding asyncio's cancelled timers."""
    gc.collect()


# The attribute of the hook module to replace for each optimisation, and its replacement.
REPLACEMENTS = {
    "deferred_messages": ("Run", RunWithoutDeferral),
    "garbage_collection": ("_TOKENS_BETWEEN_COLLECTIONS", math.inf),
    "timer_cleanup": ("free_finished_samples", collect_garbage_only),
}

if __name__ == "__main__":
    setattr(hook, *REPLACEMENTS[sys.argv.pop(1)])
    entry_points(group="console_scripts")["inspect"].load()()
