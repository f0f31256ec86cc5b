"""The module that Inspect imports for every eval, to register the package's components.

The modules named here import their dependencies lazily, so that other evals start quickly.
"""

from inspect_ai.model import ModelAPI, modelapi

from inspect_mrcr import tasks
from inspect_mrcr.extensions import completion
from inspect_mrcr.extensions.agents import compaction
from inspect_mrcr.extensions.likelihood import measurement
from inspect_mrcr.extensions.search import scheduling
lazy from inspect_mrcr.extensions.baselines import Baseline
lazy from inspect_mrcr.extensions.hf import LocalModel
lazy from inspect_mrcr.extensions.likelihood.passage_provider import PassageModel
lazy from inspect_mrcr.extensions.replay.provider import ReplayModel

# These modules are imported only because importing them registers their tasks, solvers and metrics.
# `__all__` marks the imports as used.
__all__ = ["compaction", "completion", "measurement", "scheduling", "tasks"]


@modelapi(name="mrcr")
def get_baseline_provider() -> type[ModelAPI]:
    """Return the provider of the baseline models, such as `mrcr/oracle`, which need no server."""
    return Baseline


@modelapi(name="mrcr-hf")
def get_hf_provider() -> type[ModelAPI]:
    """Return the provider of local Hugging Face models."""
    return LocalModel


@modelapi(name="mrcr-passage")
def get_passage_provider() -> type[ModelAPI]:
    """Return the provider that `mode=likelihood` puts in front of the evaluated model.

    It forwards each request to that model, and keeps only the log-probabilities of the expected
    passage. Otherwise the log would have an entry for every token of the prompt.
    """
    return PassageModel


@modelapi(name="saved")
def get_replay_provider() -> type[ModelAPI]:
    """Return the provider that reads replies from a file instead of calling a model."""
    return ReplayModel
