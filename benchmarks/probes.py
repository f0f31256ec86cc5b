"""The tokens that truncation probes add to a default run on a server that does not truncate."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import Row
from benchmarks.runs import run_eval
from tests.support.inference import InferenceServer, count_cl100k_like_tokens

_SERVER_OPTIONS: dict[str, dict[str, Any]] = {
    "more tokens than o200k_base": {"tokenizer": count_cl100k_like_tokens},
    "20% fewer tokens, and adds a long system prompt": {"ratio": 0.8, "tokens_per_prompt": 2000},
}


def measure(directory: Path) -> Iterator[Row]:
    """Yield the probes' tokens as a fraction of the samples' tokens, for each kind of server."""
    for description, options in _SERVER_OPTIONS.items():
        with InferenceServer(**options).serve() as server:
            run_eval(
                directory, "inspect_mrcr/fresh_mrcr", "--no-log-realtime", *server.get_cli_flags()
            )
        probe_tokens = server.count_total_tokens(server.probes)
        fraction = probe_tokens / server.count_total_tokens(server.calls)
        yield Row(
            f"Probes in `fresh_mrcr`, on a server that counts {description}",
            f"{fraction:.2%} more tokens, in {len(server.probes)} requests",
        )
