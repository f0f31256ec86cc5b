import pytest
from inspect_ai.agent import react
from inspect_ai.model import get_model
from inspect_ai.tool import bash, python

from inspect_mrcr import fresh_mrcr, openai_mrcr_v2
from inspect_mrcr.errors import ParameterError
from tests.support.running import get_metrics, get_outcomes, run_eval
from tests.support.synthetic_data import make_openai_row, save_rows


def test_oracle_is_exact_only_when_needle_is_inside_window(tmp_path):
    rows = [make_openai_row(seed, pairs=pairs) for seed in range(12) for pairs in (20, 100)]
    task = openai_mrcr_v2(data=save_rows(tmp_path / "rows.parquet", rows))
    log = run_eval(task, model_args={"window": "8k"})
    exact_values = set()
    for sample in log.samples:
        tokens_from_end = (1 - sample.metadata["depth"]) * sample.metadata["tokens"]
        # The baseline only estimates token counts, so needles near the boundary are not checked.
        if not 6500 < tokens_from_end < 10_000:
            exact = sample.scores["mrcr"].value["exact"]
            assert exact == (tokens_from_end < 8192)
            exact_values.add(exact)
    assert exact_values == {0, 1}
    assert get_metrics(log)["coverage"] == 1


def test_random_passage_mostly_returns_distractors(tmp_path):
    data = save_rows(tmp_path / "rows.parquet", map(make_openai_row, range(20)))
    log = run_eval(openai_mrcr_v2(data=data), "mrcr/random-passage")
    assert get_outcomes(log).count("distractor") > 15


def test_baseline_lists_choices_when_name_is_unknown():
    with pytest.raises(ParameterError, match=r"oracle.*random-needle.*random-passage"):
        get_model("mrcr/random")


def test_baseline_raises_when_model_argument_is_unknown():
    with pytest.raises(ParameterError, match="windw"):
        get_model("mrcr/oracle", windw="8k")


@pytest.mark.parametrize("dialect", ["openai", "google"])
@pytest.mark.parametrize("create_tool", [python, bash])
def test_oracle_copies_passage_with_offered_tool_when_delivery_is_file(create_tool, dialect):
    task = fresh_mrcr(needles=2, bins="8k", per_cell=1, dialect=dialect, delivery="file")
    log = run_eval(task, solver=react(tools=[create_tool()]), sandbox="local")
    assert get_outcomes(log) == ["exact"]
