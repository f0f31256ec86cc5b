"""Fallbacks for the records that logs of formats 1 and 2 lack."""

import re
from collections.abc import Mapping
from typing import Any

from inspect_ai.log import EvalSpec
from inspect_ai.scorer import Score

from inspect_mrcr.metadata import Provenance, SampleMetadata, ScoreMetadata

# The placeholder for `Provenance.revision` and `Provenance.pool` if a log does not record them.
UNRECORDED = "unrecorded"

# The dialect (prompt wording) of each dataset that does not use OpenAI's.
_DIALECTS_BY_DATASET = {"google_mrcr_v2": "google", "michelangelo_mrcr": "michelangelo"}


def infer_provenance(spec: EvalSpec, sample_metadata: Mapping[str, Any]) -> Provenance:
    """Infer the provenance of a log in which neither the task nor the samples record one.

    The revision is `UNRECORDED`, so the log is never grouped with runs whose data is known.
    """
    dataset, arguments = spec.dataset.name or spec.task, spec.task_args
    is_generated = dataset in ("fresh_mrcr", "michelangelo_mrcr")
    dialect = arguments.get("dialect") or _DIALECTS_BY_DATASET.get(dataset, "openai")
    return Provenance(
        dataset=dataset,
        revision=UNRECORDED,
        official=spec.task_description == "Official data.",
        grader=sample_metadata.get("grader") or ("openai" if dialect == "openai" else "google"),
        tools=arguments.get("tools", "none"),
        dialect=dialect,  # type: ignore[arg-type]  # Pydantic validates it.
        seed=arguments.get("seed") if is_generated else None,
        pool=UNRECORDED if is_generated else None,
    )


def parse_score_metadata(score: Score, target_ordinal: int) -> ScoreMetadata:
    """Parse a score's metadata.

    A log of format 1 has no `needle_given` field (the ordinal of the needle that the reply copies),
    so that value is parsed from the score's explanation.
    """
    metadata, explanation = ScoreMetadata.model_validate(score.metadata), score.explanation or ""
    if "needle_given" not in metadata.model_fields_set:
        if match := re.search(r"Gave the (\d+)\w\w needle", explanation):
            metadata.needle_given = int(match[1])
        elif metadata.outcome == "exact" or "The right needle" in explanation:
            metadata.needle_given = target_ordinal
    return metadata


def is_unproven_truncation(sample: SampleMetadata, score: ScoreMetadata, answer: str) -> bool:
    """Return whether a format 2 score is `truncated` although its token count is plausible.

    The server may have read the whole prompt, so the score of 0 cannot be trusted. Such a sample
    counts as ungraded until the log is scored again.
    """
    is_format_2 = "unchecked" not in score.model_fields_set
    if is_format_2 and score.outcome == "truncated" and score.token_counts:
        return not score.token_counts.is_impossible(sample.is_english(answer))
    return False
