"""The identity of an eval configuration, which decides whether scores may be pooled or compared."""

from collections.abc import Sequence
from typing import NamedTuple

from inspect_mrcr.metadata import Provenance


class EvalIdentity(NamedTuple):
    """Identifies the eval configuration that a sample belongs to.

    Attributes:
        provenance: The data, grader and variant.
        task_version: A version such as `1-C`. The number changes when scores stop being comparable.
            The letter does not affect scores, and is ignored in comparisons.
    """

    provenance: Provenance
    task_version: str

    def find_differences(self, other: EvalIdentity) -> dict[str, str]:
        """Map each field that differs from `other` to a text with both values: `1 against 0`."""
        differences = {
            name: f"{getattr(self.provenance, name)} against {getattr(other.provenance, name)}"
            if name != "files"
            else "with the same names but different checksums"
            for name in self.provenance.find_differences(other.provenance)
        }
        version, other_version = (
            identity.task_version.partition("-")[0] for identity in (self, other)
        )
        if version != other_version:
            differences["task version"] = f"{version} against {other_version}"
        return differences


def merge_identities(identities: Sequence[EvalIdentity]) -> EvalIdentity:
    """Return the first of `identities`, with the union of their `provenance.files`.

    `find_differences` must be empty for every pair of `identities`.
    """
    files = {**identity.provenance.files for identity in identities}
    provenance, task_version = identities[0]
    return EvalIdentity(provenance.model_copy(update={"files": files}), task_version)
