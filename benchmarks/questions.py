"""What the `questions` parameter saves by asking several questions about one conversation.

This measures the tokens that are billed to reach a given margin of error, and llama-server's
prompt processing time. The llama-server measurement needs two environment variables:
`LLAMA_SERVER`, the path of the executable, and `LLAMA_MODEL`, the path of a GGUF file.
"""

import os
import re
import socket
import subprocess
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx

from benchmarks.measuring import Row, run_program
from inspect_mrcr.bins import Cell
from inspect_mrcr.stats.intervals import Observation, estimate_mean
from tests.support.billing import CACHE_READ_PRICE, CACHE_WRITE_PRICE

_MARGIN = 0.05
_QUESTION_COUNT = 16
_PORT = 18500
_SERVER_URL = f"http://127.0.0.1:{_PORT}"


def measure(directory: Path) -> Iterator[Row]:
    """Yield the billed tokens at several correlations, and then llama-server's prompt time."""
    baseline_count = _count_conversations_needed(questions=1, correlation=0)
    for correlation in (0, 0.1, 0.2, 0.3, 0.5):
        conversation_count = _count_conversations_needed(_QUESTION_COUNT, correlation)
        # Each conversation is written to the cache once, and read for each other question.
        billed_prompts = conversation_count * (
            CACHE_WRITE_PRICE + (_QUESTION_COUNT - 1) * CACHE_READ_PRICE
        )
        yield Row(
            f"Tokens billed for ±{100 * _MARGIN:.0f} points with questions={_QUESTION_COUNT}, "
            f"if scores within a conversation have a correlation of {correlation}",
            f"{billed_prompts / baseline_count:.2f} of those with questions=1 "
            f"({conversation_count} conversations, not {baseline_count})",
        )
    description = f"Prompt processing on llama-server, questions={_QUESTION_COUNT} against 1"
    if not (os.environ.get("LLAMA_SERVER") and os.environ.get("LLAMA_MODEL")):
        yield Row(description, "not measured: set LLAMA_SERVER and LLAMA_MODEL")
        return
    tokens, seconds = _measure_prompt_processing(directory, _QUESTION_COUNT)
    baseline_tokens, baseline_seconds = _measure_prompt_processing(directory, questions=1)
    yield Row(
        description,
        f"{tokens / baseline_tokens:.3f} of the tokens ({tokens:,.0f} of {baseline_tokens:,.0f}), "
        f"{seconds / baseline_seconds:.3f} of the time",
    )


def _count_conversations_needed(questions: int, correlation: float) -> int:
    """Return the fewest conversations at which a cell that scores 50% has a margin of `_MARGIN`."""

    def is_within_margin(conversation_count: int) -> bool:
        observations = [
            Observation(Cell(needles=8, bin=8192), str(conversation), str(conversation), {})
            for conversation in range(conversation_count)
            for _ in range(questions)
        ]
        # This estimate supplies only the sample structure. Its value and variance are replaced.
        design = estimate_mean(observations, [0] * len(observations))
        # A score of 50% has a variance of 0.25, which correlation within a conversation inflates.
        variance = 0.25 * (1 + (questions - 1) * correlation) / len(observations)
        low, high = replace(design, value=0.5, variance=variance).compute_interval()
        return (high - low) / 2 <= _MARGIN

    # `bisect_left` returns an index into the range, which starts at 3 conversations.
    return 3 + bisect_left(range(3, 1000), True, key=is_within_margin)


def _measure_prompt_processing(directory: Path, questions: int) -> tuple[float, float]:
    """Run two cells on a new llama-server, and return its prompt tokens and prompt seconds."""
    with socket.create_server(("127.0.0.1", _PORT)):
        pass  # This raises OSError if the port is in use.
    command = [os.environ["LLAMA_SERVER"], "-m", os.environ["LLAMA_MODEL"], "--port", str(_PORT)]
    command += ["--host", "127.0.0.1", "-c", "8192", "-np", "1", "-t", "1", "--metrics"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_server_ready():
                if server.poll() is not None:
                    raise RuntimeError(f"{' '.join(command)} exited before it was ready.")
                time.sleep(0.2)
            run_program(
                *("inspect", "eval", "inspect_mrcr/fresh_mrcr", "-Tneedles=4,8", "-Tbins=4k"),
                *(f"-Tper_cell={_QUESTION_COUNT}", f"-Tquestions={questions}", "--max-tokens=8"),
                *("--model=openai-api/local/model", f"--model-base-url={_SERVER_URL}/v1"),
                *("--max-connections=1", "--display=none", "--log-dir", directory / "llama"),
            )
            metrics_text = _get_endpoint("metrics").text
        finally:
            server.terminate()
    metrics = dict(re.findall(r"^llamacpp:(\w+) (\S+)", metrics_text, re.MULTILINE))
    return float(metrics["prompt_tokens_total"]), float(metrics["prompt_seconds_total"])


def _is_server_ready() -> bool:
    """Return whether llama-server's health check succeeds."""
    with suppress(httpx.TransportError):
        return _get_endpoint("health").is_success
    return False


def _get_endpoint(path: str) -> httpx.Response:
    """Send a GET request to llama-server, ignoring any proxy settings."""
    return httpx.get(f"{_SERVER_URL}/{path}", trust_env=False)
