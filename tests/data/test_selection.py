import random
from dataclasses import replace
from itertools import groupby

from inspect_mrcr import google_mrcr_v2, openai_mrcr_v2
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.samples import ensure_unique_ids
from tests.data.helpers import GOOGLE_ROWS, expect_error, get_specs
from tests.support.synthetic_data import (
    get_google_file_name,
    make_google_rows,
    make_openai_row,
    save_rows,
)

# Five rows in each of four cells. 30 pairs of messages are in the 8k bin, and 70 in the 16k bin.
ROWS = [
    make_openai_row(f"{needles}/{pairs}/{seed}", needles, pairs)
    for needles in (2, 4)
    for pairs in (30, 70)
    for seed in range(5)
]


def get_ids(task):
    return [sample.id for sample in task.dataset]


def test_selection_interleaves_cells_regardless_of_file_order(tmp_path):
    ids = get_ids(openai_mrcr_v2(data=save_rows(tmp_path / "a.parquet", ROWS)))
    cells = [sample_id.rpartition("-")[0] for sample_id in ids]
    assert cells == ["2n-8k", "2n-16k", "4n-8k", "4n-16k"] * 5
    shuffled_rows = random.Random(0).sample(ROWS, len(ROWS))
    assert get_ids(openai_mrcr_v2(data=save_rows(tmp_path / "b.parquet", shuffled_rows))) == ids


def test_larger_selection_is_superset_with_same_ids(tmp_path):
    data = save_rows(tmp_path / "rows.parquet", ROWS)
    answers_by_id = {sample.id: sample.target for sample in openai_mrcr_v2(data=data).dataset}
    distinct_selections = set()
    for seed in range(8):
        single_cell_task = openai_mrcr_v2(data=data, per_cell=2, seed=seed, needles=4, bins="16k")
        two_per_cell_ids = get_ids(openai_mrcr_v2(data=data, per_cell=2, seed=seed))
        three_per_cell_ids = get_ids(openai_mrcr_v2(data=data, per_cell=3, seed=seed))
        assert len(single_cell_task.dataset) == 2
        assert len(two_per_cell_ids) == 8
        assert len(three_per_cell_ids) == 12
        assert set(get_ids(single_cell_task)) < set(two_per_cell_ids) < set(three_per_cell_ids)
        assert all(answers_by_id[sample.id] == sample.target for sample in single_cell_task.dataset)
        distinct_selections.add(tuple(two_per_cell_ids))
    assert len(distinct_selections) == 8


def test_selection_keeps_samples_of_one_conversation_consecutive(tmp_path):
    rows = [row for seed in range(4) for row in make_google_rows(seed)]
    task = google_mrcr_v2(needles=2, data=save_rows(tmp_path / "rows.csv", rows))
    groups = groupby(sample.metadata["conversation"] for sample in task.dataset)
    assert [len(list(group)) for _, group in groups] == [4] * 4


def test_selection_error_lists_available_bins(data):
    with expect_error("1m", "bins=8k", error_type=ParameterError):
        openai_mrcr_v2(data=data, bins="1m")


def test_selection_error_lists_available_needle_counts(data):
    with expect_error("4 needles", "needles=2", error_type=ParameterError):
        openai_mrcr_v2(data=data, needles="2,4")


def test_selection_error_lists_needle_counts_of_files_that_selection_skips(tmp_path):
    save_rows(tmp_path / "google" / get_google_file_name(2, 8192), GOOGLE_ROWS)
    with expect_error("8 needles", "needles=2", error_type=ParameterError):
        google_mrcr_v2(data="google")


def test_selection_notice_counts_selected_and_available_samples(tmp_path, capsys):
    openai_mrcr_v2(data=save_rows(tmp_path / "rows.parquet", ROWS), needles=2)
    assert "10 of 20 samples in 2 cells" in capsys.readouterr().err


def test_ensure_unique_ids_lengthens_only_colliding_ids(data):
    first_spec, second_spec, third_spec, _ = get_specs(openai_mrcr_v2(data=data))
    first_spec = replace(first_spec, digest="a" * 16)
    colliding_spec = replace(second_spec, digest="a" * 8 + "0" * 8)
    ids = [spec.id for spec in ensure_unique_ids([first_spec, colliding_spec, third_spec])]
    assert ids == [
        "2n-8k-aaaaaaaaaaaaaaaa",
        "2n-8k-aaaaaaaa00000000",
        f"2n-8k-{third_spec.digest[:8]}",
    ]
