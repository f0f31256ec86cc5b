"""The per-sample measurement of likelihood mode, and its statistics.

`recovery` adapts the measure of the Marin project (marin-community/marin).
"""

import math
from collections.abc import Sequence

from pydantic import BaseModel

from inspect_mrcr.stats.estimators import Statistic
from inspect_mrcr.stats.intervals import Observation, Values

# If the needles lower a model's loss by less than this, in nats per token, the model cannot copy a
# passage at all. That reduction is the denominator of `recovery`, which is then not reported.
_MIN_NEEDLE_GAIN = 0.1

_GAIN_TOO_SMALL = f"the needles alone help the model by under {_MIN_NEEDLE_GAIN} nats per token"
_CHOICE_NOT_MEASURED = (
    "the other needles' openings were not measured, as in older logs and on a server with more "
    "than two needles"
)


class Measurement(BaseModel):
    """The negative log-likelihood, in nats, of one sample's passage after each of three prompts.

    All three prompts keep the few-shot examples.

    Attributes:
        whole: The loss after the whole conversation.
        needles_only: The loss after the needles and the question.
        question_only: The loss after the question alone.
        tokens: The passage's length in the model's tokens.
        bytes: The passage's length in UTF-8 bytes.
        choice: The probability of the passage's opening after the whole conversation, divided by
            the sum for all the needles' openings. An opening is a needle's shortest leading text
            that no other needle starts with. It is NaN if the other needles were not measured.
    """

    whole: float
    needles_only: float
    question_only: float
    tokens: int
    bytes: int
    choice: float

    @property
    def value(self) -> dict[str, float]:
        """The sample's `Score.value`.

        It includes every field, because Inspect averages `Score.value` over epochs, but not
        `Score.metadata`.
        """
        bits_per_byte = self.whole / math.log(2) / self.bytes
        return {"bits_per_byte": bits_per_byte, "fit": 1, **self.model_dump()}


# The score values of a sample that exceeded the context window. They add 0 to every sum.
NOT_MEASURED: Values = {
    "bits_per_byte": math.nan,
    "fit": 0,
    **dict.fromkeys(Measurement.model_fields, 0),
}


def upgrade_likelihood_values(values: Values) -> Values:
    """Convert a sample's values from an older log to the current definition of `choice`.

    Logs that measured a fourth prompt, `no_needles`, store the unnormalised probability of the
    target needle's opening as `choice`. It cannot be normalised from the log, so it becomes NaN.
    """
    if "no_needles" not in values:
        return values
    return {key: values[key] for key in NOT_MEASURED if key in values} | {"choice": math.nan}


def _check_choice_measured(observations: Sequence[Observation]) -> str | None:
    """Return the reason not to report `choice` if any sample lacks it, or else None."""
    choices = (
        upgrade_likelihood_values(observation.values)["choice"] for observation in observations
    )
    return _CHOICE_NOT_MEASURED if any(math.isnan(choice) for choice in choices) else None


def _check_needle_gain(observations: Sequence[Observation]) -> str | None:
    """Return the reason not to report `recovery` if its denominator is too small, or else None."""
    question_only, needles_only, tokens = (
        math.fsum(observation.values[key] for observation in observations)
        for key in ("question_only", "needles_only", "tokens")
    )
    return _GAIN_TOO_SMALL if question_only - needles_only < _MIN_NEEDLE_GAIN * tokens else None


BITS_PER_BYTE = Statistic(
    name="bits_per_byte",
    title="bits per byte",
    compute_terms=lambda values: (values["whole"] / math.log(2), values["bytes"]),
    caption="Bits per byte of the passage, given the whole conversation. Lower is better.",
    fit_only=True,
    scale="positive",
    in_points=False,
    higher_is_better=False,
)
CHOICE = Statistic(
    name="choice",
    title="choice",
    compute_terms=lambda values: (values["choice"], values["fit"]),
    caption="Choice: the target needle's fraction of the probability of all needles. "
    "Chance is 1 / needles.",
    fit_only=True,
    in_points=False,
    find_withholding_reason=_check_choice_measured,
)
# This is 1 if the whole conversation lowers the loss as much as the needles alone do, and 0 if the
# loss is the same as after the question alone.
RECOVERY = Statistic(
    name="recovery",
    title="recovery",
    compute_terms=lambda values: (
        values["question_only"] - values["whole"],
        values["question_only"] - values["needles_only"],
    ),
    caption="Recovery: the fraction of the needles' reduction in loss that remains at full length.",
    fit_only=True,
    scale="near_fraction",
    in_points=False,
    find_withholding_reason=_check_needle_gain,
)
