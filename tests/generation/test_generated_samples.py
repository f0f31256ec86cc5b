import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from inspect_mrcr import fresh_mrcr
from inspect_mrcr.errors import DataError
from inspect_mrcr.generation import generated_samples
from tests.generation.helpers import (
    POOL_RECORDS,
    create_specs,
    create_task,
    encode_json_lines,
    group_by_conversation,
    load_prompts_by_id,
    parametrize_dialects,
)
from tests.support.running import get_metrics, run_eval

LOAD_SCRIPT = """
import json, sys
from inspect_mrcr.samples import ConversationSource
source, question = json.load(sys.stdin)
json.dump(ConversationSource.deserialize(source).load(question), sys.stdout)
"""


@pytest.fixture
def pool_path():
    """The path of a pool file, relative to the working directory."""
    path = Path("pool.jsonl")
    path.write_text(encode_json_lines(POOL_RECORDS))
    return path


def test_sample_is_same_when_selection_is_larger():
    small_selection = load_prompts_by_id(fresh_mrcr(needles=4, bins="16k", per_cell=2))
    large_selection = load_prompts_by_id(fresh_mrcr(needles="2,4", bins="4k-16k", per_cell=3))
    assert small_selection.items() < large_selection.items()


def test_sample_differs_when_seed_differs():
    first_prompts, second_prompts = (
        load_prompts_by_id(fresh_mrcr(needles=4, bins="16k", per_cell=2, seed=seed))
        for seed in (0, 1)
    )
    assert first_prompts.keys().isdisjoint(second_prompts)
    assert not any(prompt in first_prompts.values() for prompt in second_prompts.values())


def test_per_cell_counts_samples_when_conversation_has_several_questions():
    specs = create_specs(bins="8k", per_cell=40, questions=16)
    assert [len(group) for group in group_by_conversation(specs)] == [16, 16, 8]


def test_samples_with_several_questions_are_same_when_per_cell_is_larger():
    small_selection, large_selection = (
        create_specs(bins="8k", per_cell=count, questions=16) for count in (20, 40)
    )
    assert [spec.id for spec in small_selection] == [spec.id for spec in large_selection[:20]]
    assert [spec.answer for spec in small_selection] == [
        spec.answer for spec in large_selection[:20]
    ]
    assert small_selection[-1].load() == large_selection[19].load()


def test_sample_ids_differ_when_question_count_differs():
    single_question_specs, multi_question_specs = (
        create_specs(bins="8k", per_cell=20, questions=count) for count in (1, 16)
    )
    assert {spec.id for spec in single_question_specs}.isdisjoint(
        spec.id for spec in multi_question_specs
    )


def test_conversation_is_composed_only_when_its_sample_runs(monkeypatch):
    compose_mock = Mock(wraps=generated_samples.compose_prompt)
    monkeypatch.setattr(generated_samples, "compose_prompt", compose_mock)
    run_eval(fresh_mrcr(bins="8k,8m", per_cell=20), limit=1)
    assert compose_mock.call_count == 1


@parametrize_dialects
def test_oracle_run_scores_exact_match_and_is_logged_as_unofficial(dialect):
    log = run_eval(create_task(dialect, bins="8k", per_cell=3, seed=5))
    assert get_metrics(log)["exact"] == 1
    assert all(0 < sample.metadata["depth"] < 1 for sample in log.samples)
    provenance = log.eval.metadata["mrcr"]
    assert provenance["official"] is False
    assert provenance["dialect"] == dialect
    assert provenance["seed"] == 5
    assert "Unofficial" in log.eval.task_description


@pytest.mark.parametrize(
    ("pool_template", "working_directory"),
    [("builtin", "other"), ("{directory}/pool.jsonl", "other"), ("pool.jsonl", ".")],
)
@pytest.mark.usefixtures("pool_path")
def test_source_loads_same_prompt_in_new_process(pool_template, working_directory, tmp_path):
    pool = pool_template.format(directory=tmp_path)
    spec = create_specs(needles=4, bins="8k", per_cell=4, questions=2, pool=pool)[-1]
    (tmp_path / "other").mkdir()
    output = subprocess.check_output(
        [sys.executable, "-c", LOAD_SCRIPT],
        input=json.dumps([spec.source.serialize(), spec.question]),
        cwd=tmp_path / working_directory,
        text=True,
        timeout=120,
    )
    assert [tuple(message) for message in json.loads(output)] == spec.load()


def test_source_raises_when_pool_file_has_changed(pool_path, monkeypatch):
    (spec,) = create_specs(needles=4, bins="8k", per_cell=1, pool=pool_path)
    pool_path.write_text(encode_json_lines(POOL_RECORDS[1:]))
    # Clear the opened pools, as in a new process, so that the file is read again.
    monkeypatch.setattr(generated_samples, "_pools_by_fingerprint", {})
    with pytest.raises(DataError, match=rf"pool\.jsonl.*{spec.source.pool_fingerprint}"):
        spec.load()
