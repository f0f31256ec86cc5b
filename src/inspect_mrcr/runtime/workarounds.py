"""Operations for which Inspect has no API. Each has a test that fails if Inspect changes."""

import gc
from contextlib import suppress
from typing import NoReturn

import anyio
from inspect_ai.event import ModelEvent
from inspect_ai.model import cache_path
from inspect_ai.util import LimitExceededError


def abort_from_hook(message: str) -> NoReturn:
    """End the running sample from inside a hook.

    This raises `LimitExceededError`, because Inspect suppresses any other exception from a hook.
    Its `value` and `limit` are placeholders.
    """
    raise LimitExceededError("custom", value=1, limit=1, message=message)


def remove_from_cache(call: ModelEvent) -> None:
    """Delete a call's entry from Inspect's cache, so that a retry sends the request again.

    The entry's key is not public, so the entry is found by the id of the message that it holds.
    """
    if not call.cache or call.output.empty or not call.output.message.id:
        return
    # An entry that this call wrote is no older than the call, so older files are skipped. The
    # margin is 2 seconds because some file systems round modification times that coarsely.
    min_mtime = call.timestamp.timestamp() - 2 if call.cache == "write" else 0
    message_id = call.output.message.id.encode()
    for path in cache_path(call.model).glob("*"):
        with suppress(OSError):
            if path.stat().st_mtime >= min_mtime and message_id in path.read_bytes():
                path.unlink()


async def free_finished_samples(collect_garbage: bool) -> None:
    """Release the conversations of finished samples.

    Each request leaves a cancelled timer in asyncio's queue, and the timer references the sample's
    context. asyncio purges cancelled timers only when it has over 100 of them, so this function
    creates and cancels 200 more. Under nest_asyncio that has no effect: a timer stays until its
    deadline.

    Args:
        collect_garbage: Whether to run the garbage collector too. Python runs it only after many
            object allocations, and a conversation that is one large string causes too few.
    """
    for _ in range(200):
        with anyio.move_on_after(3600):
            pass
    await anyio.sleep(0)
    if collect_garbage:
        gc.collect()
