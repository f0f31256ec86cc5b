import pytest

from inspect_mrcr.cli.shared_options import build_model, build_task
from inspect_mrcr.errors import ParameterError
from tests.support.running import run_cli


@pytest.mark.parametrize(
    ("arguments", "expected_texts"),
    [
        (["plan", "mrcr_v3"], ["mrcr_v3", "openai_mrcr_v2"]),
        (["plan", "michelangelo_mrcr", "-Tneedles=4"], ["michelangelo_mrcr", "needles", "bins"]),
        (["plan", "fresh_mrcr", "-T", "needles"], ["needles", "name=value"]),
        (["plan", "fresh_mrcr", "-T", "needles=[2"], ["needles=[2", "YAML"]),
        (["audit", "missing.parquet"], ["missing.parquet"]),
        (["generate", "-Tper_cell=1", "-o", "x.csv"], ["x.csv", ".parquet"]),
    ],
)
def test_command_reports_value_on_one_line_when_argument_is_invalid(arguments, expected_texts):
    result = run_cli(*arguments)
    assert result.exit_code == 2
    for text in expected_texts:
        assert text in result.stderr.splitlines()[-1]


def test_build_task_parses_yaml_values_and_accepts_hyphen_in_parameter_name():
    task = build_task("inspect_mrcr/fresh_mrcr", ["needles=[2, 4]", "bins=8k", "per-cell=1"])
    assert sorted(sample.metadata["needles"] for sample in task.dataset) == [2, 4]


def test_build_model_raises_parameter_error_when_provider_is_unknown():
    with pytest.raises(ParameterError, match="--model unknown/model"):
        build_model("unknown/model", [], base_url=None)
