import pytest

from inspect_mrcr import LongPrice, Prices
from inspect_mrcr.cli.billing import RequestSize, compute_cost
from inspect_mrcr.errors import ParameterError


@pytest.mark.parametrize(
    ("request_size", "cached", "expected"),
    [
        # At the threshold, a million tokens cost 2 as input and 10 as output.
        (RequestSize(input=272_000, output=1000), False, 0.544 + 0.01),
        # Above the threshold, they cost 4 as input and 15 as output.
        (RequestSize(input=300_000, output=1000), False, 1.2 + 0.015),
        # A cache read costs a tenth of the input price.
        (RequestSize(input=300_000, read=300_000), True, 0.12),
    ],
)
def test_compute_cost_surcharges_whole_request_only_above_threshold(request_size, cached, expected):
    prices = Prices(input=2, output=10, long=LongPrice.parse("272k:2:1.5"))
    assert compute_cost(request_size, prices, cached) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["200k:2", "200,000:2x", " 200K : 2.0", "200000:2:2"])
def test_long_price_parses_equivalent_spellings(text):
    assert LongPrice.parse(text) == (200_000, 2, 2)


@pytest.mark.parametrize("text", ["272k", "272k:0.5", "272k:2:0.5", "272k:1,5"])
def test_long_price_raises_parameter_error_when_multiplier_is_invalid(text):
    with pytest.raises(ParameterError, match=text):
        LongPrice.parse(text)
