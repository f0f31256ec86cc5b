"""Rows and helpers that the tests of `inspect_mrcr.data` share."""

import json
from contextlib import contextmanager

import pytest

from inspect_mrcr import google_mrcr_v2
from inspect_mrcr.errors import DataError
from inspect_mrcr.samples import read_task_samples
from tests.support.synthetic_data import (
    V2,
    encode_csv,
    encode_parquet,
    get_google_file_name,
    make_google_rows,
    make_openai_row,
)

PREFIX_COLUMN = "random_string_to_prepend"
# One row in each of the cells 2n-8k, 4n-8k and 8n-16k. The targets' ordinals are 1, 3 and 8.
OPENAI_ROWS = [
    make_openai_row(0),
    make_openai_row(1, 4, ordinal=3),
    make_openai_row(2, 8, pairs=70, ordinal=8),
]
# Four rows in the 8k bin, which share one conversation that has two groups of two needles.
GOOGLE_ROWS = list(make_google_rows(0))
GOOGLE_CSV = encode_csv(GOOGLE_ROWS)
GOOGLE_URL_PATH = f"/mrcr_v2/{get_google_file_name(2, 8192)}"


@contextmanager
def expect_error(*expected_values, error_type=DataError):
    """Assert that the block raises `error_type`, and that its message has `expected_values`."""
    with pytest.raises(error_type) as error_info:
        yield
    for value in expected_values:
        assert str(value) in str(error_info.value)


def get_specs(task):
    return read_task_samples(task).specs


def get_provenance(task):
    return task.metadata["mrcr"]


def get_sorted_prompts(task):
    """Return each sample's id, answer and prompt, sorted by id."""
    return sorted((spec.id, spec.answer, spec.load()) for spec in get_specs(task))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def load_google_task(data=None):
    """Return Google's task for the cell of `GOOGLE_ROWS`."""
    return google_mrcr_v2(needles=2, bins="8k", data=data)


def publish_openai_v2(file_server, rows):
    """Serve `rows` as the two 2-needle files of OpenAI's v2."""
    for part in (0, 1):
        file_server.add_to_hub(V2, f"2needle/2needle_{part}.parquet", encode_parquet(rows[part::2]))


def encode_csv_with_second_row(**values):
    """Return a CSV of Google's first two rows, with `values` overriding the second row."""
    return encode_csv([GOOGLE_ROWS[0], GOOGLE_ROWS[1] | values])


def transform_prompts(transform):
    """Return `OPENAI_ROWS` with `transform` applied to each list of messages."""
    return [row | {"prompt": transform(json.loads(row["prompt"]))} for row in OPENAI_ROWS]


def split_google_row(row, transform=lambda context, question: (context, question)):
    """Split a row's prompt into `context` and `question`, as OpenCompass's copy of the data does.

    `transform` receives those two texts, and returns the texts to store.
    """
    context, question = transform(row["queries"].removesuffix(row["view_ops"]), row["view_ops"])
    return {"context": context, "question": question, "answers": [row["answer"]]}
