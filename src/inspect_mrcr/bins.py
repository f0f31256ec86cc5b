"""Length bins. Code identifies a bin by its upper bound in tokens, and users by its label."""

from collections.abc import Iterable
from typing import NamedTuple

# The bins of the published data: 8k, 16k, and so on, doubling up to 8m. Cumulative scores and the
# AUC (the area under the curve of score against length) are computed over these bins.
PUBLISHED_BINS = tuple(8192 << power for power in range(11))

# Generated data also has 2k and 4k, for small models.
ALL_BINS = (2048, 4096, *PUBLISHED_BINS)

# The number of tokens that each suffix of a label stands for: 1,048,576 and 1,024.
UNITS = {"m": 1 << 20, "k": 1 << 10}


def format_bin(upper_bound: int) -> str:
    """Return a bin's label, such as `128k` for 131,072."""
    unit = "m" if upper_bound >= UNITS["m"] else "k"
    return f"{upper_bound // UNITS[unit]}{unit}"


BINS_BY_LABEL = {format_bin(upper_bound): upper_bound for upper_bound in ALL_BINS}

# Model vendors usually publish the cumulative score and the AUC up to 128k and up to 1m. So the
# metrics and the report's overview show those statistics at these two bins.
HEADLINE_BINS = (BINS_BY_LABEL["128k"], BINS_BY_LABEL["1m"])


def format_bins(upper_bounds: Iterable[int]) -> str:
    """Return the bins' labels in ascending order, such as `8k, 32k`."""
    return ", ".join(map(format_bin, sorted(upper_bounds)))


def find_bin(token_count: int) -> int:
    """Return the upper bound of the smallest published bin that can hold `token_count` tokens.

    If `token_count` exceeds every bin, the result is the largest bin.
    """
    return next((bound for bound in PUBLISHED_BINS if token_count <= bound), PUBLISHED_BINS[-1])


def get_bins_up_to(upper_bound: int) -> tuple[int, ...]:
    """Return the published bins from 8k to `upper_bound` inclusive."""
    return PUBLISHED_BINS[: PUBLISHED_BINS.index(upper_bound) + 1]


class Cell(NamedTuple):
    """A needle count and the upper bound of a length bin, written as `8n-128k`.

    The needles of a conversation are the replies to identical requests. The question asks for one
    of them. Samples are selected, and scores are reported, by cell.
    """

    needles: int
    bin: int

    def __str__(self) -> str:
        return f"{self.needles}n-{format_bin(self.bin)}"
