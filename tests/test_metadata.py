import pytest

from inspect_mrcr.metadata import Provenance
from inspect_mrcr.options import Variant

# Logs of format 2 have neither `delivery` nor `hops`.
FORMAT_2_PROVENANCE = {
    "version": 2,
    "dataset": "google_mrcr_v2",
    "revision": "v2p1",
    "official": True,
    "grader": "google",
    "dialect": "google",
}


def test_provenance_has_default_variant_when_log_lacks_its_fields():
    provenance = Provenance.model_validate(FORMAT_2_PROVENANCE)
    assert provenance.delivery == "prompt"
    assert provenance.hops == 1
    assert provenance.deviations == {}


@pytest.mark.parametrize("fields", [{"delivery": "file"}, {"hops": 4}])
def test_provenance_is_unofficial_and_different_when_variant_deviates(fields):
    original_provenance = Provenance.model_validate(FORMAT_2_PROVENANCE)
    modified_provenance = original_provenance.with_variant(Variant(**fields))
    assert not modified_provenance.official
    assert set(original_provenance.find_differences(modified_provenance)) == {"official", *fields}
