import pytest

from inspect_mrcr import fresh_mrcr
from inspect_mrcr.samples import read_task_samples
from tests.extensions.replay.helpers import read_reply_file
from tests.support.file_layouts import write_jsonl
from tests.support.synthetic_data import save_rows


@pytest.fixture
def specs():
    """The three samples that the reply files in `tests/cases/files` answer."""
    return read_task_samples(fresh_mrcr(needles=2, bins="2k", per_cell=3)).specs


@pytest.fixture
def read_row(specs, tmp_path):
    """A function that saves one row for the first sample, and returns the reply that is read."""

    def save_and_read(fields, suffix=".jsonl"):
        write_rows = save_rows if suffix == ".csv" else write_jsonl
        path = write_rows(tmp_path / f"x{suffix}", [{"id": specs[0].id, **fields}])
        return read_reply_file(specs, path).by_sample[specs[0].id]

    return save_and_read
