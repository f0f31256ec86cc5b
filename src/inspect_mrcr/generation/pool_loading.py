"""Loading a finite pool, from a pool file or from OpenAI's published conversations."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from inspect_mrcr.console import track_progress
from inspect_mrcr.data.cache import get_or_create_bytes
from inspect_mrcr.data.selection import Selection
from inspect_mrcr.generation.pool import FinitePool
from inspect_mrcr.generation.pool_file import is_valid_pool_turn, read_pool
from inspect_mrcr.prompts.conversation import Turn
from inspect_mrcr.prompts.dialects import OPENAI
from inspect_mrcr.samples import SampleSpec, compute_digest
from inspect_mrcr.tokens import TokenCounter
lazy from inspect_mrcr.data.openai import V2, OpenAIPublisher


def load_finite_pool(name: str) -> FinitePool:
    """Load the pool `name`, which is `openai` or the path of a pool file.

    Raises:
        DataError: If the file is missing or malformed, or a download fails.
    """
    turns = _load_openai_turns() if name == "openai" else read_pool(Path(name).expanduser())
    # Sorting makes the fingerprint and the conversations independent of the order of the rows.
    turns.sort(key=lambda turn: turn.text)
    fingerprint = compute_digest(*(compute_digest(*turn.request, turn.text) for turn in turns))
    token_counts_json = get_or_create_bytes(
        f"tokens-{fingerprint}",
        lambda: to_json(TokenCounter().count_each([turn.text for turn in turns])),
    )
    return FinitePool(fingerprint, turns, from_json(token_counts_json))


def _load_openai_turns() -> list[Turn]:
    # The same passages occur in all of OpenAI's files, so the 2-needle files have enough of them.
    specs, provenance, _ = OpenAIPublisher(V2).select_samples(Selection(needles=(2,)), data=None)
    cache_file_name = f"passages-{compute_digest(*sorted(provenance.files.values()))}"
    turns_json = get_or_create_bytes(cache_file_name, lambda: to_json(_extract_turns(specs)))
    return TypeAdapter(list[Turn]).validate_json(turns_json)


def _extract_turns(specs: Iterable[SampleSpec]) -> list[Turn]:
    """Return the first turn with each distinct passage, omitting blank and invalid passages."""
    # A dict keeps the last value for each key, so the turns are read in reverse to keep the first.
    reversed_specs = sorted(specs, key=lambda spec: spec.digest, reverse=True)
    turns_by_text = {
        turn.text: turn
        for spec in track_progress(reversed_specs, "Collecting passages")
        for turn, _, _, _ in OPENAI.parse_turns(spec.load())[::-1]
    }
    return [
        turn for turn in turns_by_text.values() if turn.text.strip() and is_valid_pool_turn(turn)
    ]
