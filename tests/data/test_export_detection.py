import pytest

from inspect_mrcr import google_mrcr_v2, openai_mrcr_v2
from inspect_mrcr.data.tables import read_records
from tests.data.helpers import get_provenance
from tests.support.file_layouts import write_jsonl
from tests.support.paths import CASES_DIRECTORY


@pytest.mark.parametrize(
    ("create_task", "name"),
    [
        (openai_mrcr_v2, "hops.jsonl"),
        (openai_mrcr_v2, "hops.parquet"),
        (google_mrcr_v2, "hops.csv"),
    ],
)
def test_export_is_detected_as_generated_without_generator_column(create_task, name, tmp_path):
    rows = list(read_records(CASES_DIRECTORY / "format3" / name, (), keep_other_columns=True))
    for row in rows:
        del row["inspect_mrcr_generator"]
    task = create_task(needles=None, bins=None, data=write_jsonl(tmp_path / "x.jsonl", rows))
    assert get_provenance(task)["revision"].startswith("generated-")


def test_rows_in_publishers_format_are_not_detected_as_generated(data):
    assert get_provenance(openai_mrcr_v2(data=data))["revision"].startswith("local-")
