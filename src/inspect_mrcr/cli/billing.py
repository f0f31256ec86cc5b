"""Providers' prices, and the cost of a request."""

import math
import re
from typing import NamedTuple

from inspect_mrcr.errors import ParameterError
from inspect_mrcr.options import DECIMAL_UNITS

# Matches a multiplier of at least 1, such as `2`, `1.5` or `2x`.
_MULTIPLIER = r"([1-9]\d{0,2}(?:\.\d+)?)x?"
# The groups are the token count, its unit, the input multiplier and the output multiplier.
_LONG_PRICE_PATTERN = rf"(\d{{1,13}})([km]?):{_MULTIPLIER}(?::{_MULTIPLIER})?"


class LongPrice(NamedTuple):
    """A surcharge on the whole of each request whose prompt has more than `tokens` tokens.

    Attributes:
        tokens: The maximum prompt length, in the model's tokens, that has no surcharge.
        input: The multiplier of the input price, for both cached and uncached tokens.
        output: The multiplier of the output price.
    """

    tokens: float
    input: float
    output: float

    @classmethod
    def parse(cls, text: str) -> LongPrice:
        """Parse `TOKENS:MULTIPLIER`, `TOKENS:INPUT_MULTIPLIER:OUTPUT_MULTIPLIER` or `none`.

        As in providers' price lists, `k` is 1,000 here and `m` is 1,000,000.

        Raises:
            ParameterError: If `text` has none of these forms, or a multiplier is below 1.
        """
        # Whitespace and thousands separators are ignored.
        normalized = re.sub(r"[\s_]|,(?=\d{3})", "", text.lower())
        if normalized == "none":
            return _NO_SURCHARGE
        if not (match := re.fullmatch(_LONG_PRICE_PATTERN, normalized)):
            raise ParameterError(
                f"The surcharge {text} is not a token count and a multiplier of at least 1. "
                "Write 272k:2, 272k:2:1.5 if output has its own multiplier, or none."
            )
        tokens = int(match[1]) * DECIMAL_UNITS.get(match[2], 1)
        return cls(tokens, input=float(match[3]), output=float(match[4] or match[3]))


_NO_SURCHARGE = LongPrice(tokens=math.inf, input=1, output=1)


class Prices(NamedTuple):
    """A provider's prices.

    Attributes:
        input: The price of a million input tokens.
        output: The price of a million output tokens.
        cache_write: The price of writing to the prompt cache, as a multiple of `input`.
        cache_read: The price of reading from the prompt cache, as a multiple of `input`.
        long: The surcharge on long prompts. None means that the surcharge is unknown, so none
            is added and each cost is a lower bound.
    """

    input: float
    output: float = 0.0
    cache_write: float = 1.25
    cache_read: float = 0.1
    long: LongPrice | None = None


class RequestSize(NamedTuple):
    """The token counts of one request.

    Attributes:
        input: The number of tokens in the prompt.
        output: The number of tokens in the reply.
        cache_write: The number of `input` tokens that are written to the prompt cache.
        read: The number of `input` tokens that are read from the prompt cache.
    """

    input: int
    output: int = 0
    cache_write: int = 0
    read: int = 0


def compute_cost(request: RequestSize, prices: Prices, cached: bool) -> float:
    """Return the cost of `request` at `prices`. If `cached` is true, cache prices apply."""
    billed_input_tokens: float = request.input
    if cached:
        # `request.input` already counts these tokens once, so each multiplier is reduced by 1.
        billed_input_tokens += request.cache_write * (prices.cache_write - 1)
        billed_input_tokens += request.read * (prices.cache_read - 1)
    surcharge = prices.long if prices.long and request.input > prices.long.tokens else _NO_SURCHARGE
    input_cost = billed_input_tokens * prices.input * surcharge.input
    output_cost = request.output * prices.output * surcharge.output
    return (input_cost + output_cost) / 1_000_000
