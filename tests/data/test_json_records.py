import io
import json
import random

import pytest

from inspect_mrcr.data import json_records
from inspect_mrcr.data.json_records import InvalidJSONError, iter_json_values


def make_random_value(rng, depth=0):
    text = "".join(rng.choices('ab ,[]{}"\\\n\u2028🌊', k=rng.choice([0, 3, 80])))
    scalars = [text, None, True, -1.5e-7, 123456789, float("-inf")]
    if depth < 2 and rng.random() < 0.4:
        return [make_random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return rng.choice(scalars)


@pytest.mark.parametrize("seed", range(5))
def test_iter_json_values_returns_rows_for_any_formatting_and_chunk_size(seed, monkeypatch):
    rng = random.Random(seed)
    for _ in range(60):
        monkeypatch.setattr(json_records, "_CHUNK_CHARS", rng.randint(1, 60))
        rows = [{key: make_random_value(rng) for key in "012"} for _ in range(rng.randrange(6))]
        options = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 2])}
        json_lines = rng.choice(["\n", "\r\n\n"]).join(json.dumps(row, **options) for row in rows)
        for text in (json.dumps(rows, **options), json_lines):
            assert list(iter_json_values(io.StringIO(text))) == rows


def test_iter_json_values_reports_line_of_error_without_reading_further(monkeypatch):
    monkeypatch.setattr(json_records, "_CHUNK_CHARS", 64)
    file = io.StringIO('{"a": 1}\n' * 50 + '{"a": "truncated\n' + '{"a": 1}\n' * 1000)
    with pytest.raises(InvalidJSONError, match="line 51:"):
        list(iter_json_values(file))
    # The invalid line starts at offset 450, and the file has over 9,000 characters.
    assert file.tell() < 1000


def test_iter_json_values_rejects_value_over_size_limit(monkeypatch):
    monkeypatch.setattr(json_records, "_CHUNK_CHARS", 64)
    monkeypatch.setattr(json_records, "_MAX_VALUE_CHARS", 500)
    with pytest.raises(InvalidJSONError, match="500 characters"):
        list(iter_json_values(io.StringIO(json.dumps({"a": "x" * 5000}))))
