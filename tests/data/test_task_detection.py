import pytest

from inspect_mrcr.data.task_detection import detect_task
from tests.data.helpers import GOOGLE_ROWS, OPENAI_ROWS, split_google_row
from tests.support.synthetic_data import save_rows

OPENAI_ROW, GOOGLE_ROW = OPENAI_ROWS[0], GOOGLE_ROWS[0]


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("x.parquet", OPENAI_ROW, "openai_mrcr_v2"),
        ("2needle.parquet", OPENAI_ROW, "openai_mrcr_v1"),
        ("2needle.parquet", OPENAI_ROW | {"date_added": "12-05-2025"}, "openai_mrcr_v2"),
        ("x.parquet", {"messages": OPENAI_ROW["prompt"]}, "openai_mrcr_v2"),
        ("x.parquet", {"messages": "not a list"}, "openai_mrcr_v2"),
        ("x.csv", GOOGLE_ROW, "google_mrcr_v2"),
        ("x.parquet", split_google_row(GOOGLE_ROW), "google_mrcr_v2"),
        (
            "x.parquet",
            {"messages": [{"role": "user", "content": GOOGLE_ROW["queries"]}]},
            "google_mrcr_v2",
        ),
    ],
)
def test_detect_task_identifies_file_by_name_columns_or_dialect(name, row, expected, tmp_path):
    assert detect_task(str(save_rows(tmp_path / name, [row]))) == expected


def test_detect_task_ignores_file_without_prompts(tmp_path):
    save_rows(tmp_path / "all" / "data.csv", GOOGLE_ROWS)
    save_rows(tmp_path / "all" / "scores.csv", [{"score": 1}])
    assert detect_task("all") == "google_mrcr_v2"
