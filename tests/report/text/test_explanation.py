import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from inspect_ai.model import get_model
from inspect_ai.solver import solver

from inspect_mrcr import (
    compare,
    render,
)
from tests.report.helpers import create_small_task, run_gate, write_log
from tests.support.running import run_eval


def create_samples(*scores):
    """Return samples whose replies are identical if their scores are."""
    return [{"score": value, "reply_digest": str(value)} for value in scores]


def test_comparison_explains_difference_in_each_format():
    short_samples = create_samples(*[1] * 8)
    a = write_log(
        "a.eval", {"8k": short_samples, "16k": create_samples(1, 1, 1, 0.2)}, label="fp16"
    )
    long_samples = ["overflow", *create_samples(0.4, 1, 1)]
    b = write_log("b.eval", {"8k": short_samples, "16k": long_samples}, label="int4")
    outputs = [f"--output=out.{suffix}" for suffix in ("json", "md", "html", "svg")]
    result = run_gate(a, b, 0.05, *outputs)
    assert result.exit_code == 1
    assert result.stdout.startswith("Failed: B is 6.7 points below")

    record = json.loads(Path("out.json").read_text())
    assert record["verdict"] == "failed"
    assert [record[side]["name"] for side in "ab"] == ["fp16", "int4"]
    assert record["cells"]["8n-16k"]["coverage_a"] == 1
    assert record["cells"]["8n-16k"]["coverage_b"] == 0.75
    # Both runs score 1 at 8k. At 16k, B's mean is 0.6 and A's is 0.8.
    assert record["auc"][0]["share"] == pytest.approx((1 + 0.6) / (1 + 0.8))
    # B has no reply to one of the 12 samples, and two of the other replies differ.
    assert record["identical_replies"] == pytest.approx(9 / 11)
    assert [sample["id"] for sample in record["fell_most"]] == [
        "8n-16k-00000000",
        "8n-16k-00000001",
    ]
    assert {(change["a"], change["b"]) for change in record["changed_outcomes"]} == {
        ("exact", "overflow"),
        ("exact", "wrong_needle"),
        ("wrong_needle", "exact"),
    }

    text = Path("out.md").read_text()
    for expected in ("B keeps 88.9%", "81.8% of the replies", "a drop of 5 points from no change"):
        assert expected in text
    assert "| 8n-16k-00000001 | exact | wrong_needle | 100.0 | 40.0 |" in text
    assert ElementTree.parse("out.svg").getroot().tag.endswith("svg")


def test_comparison_warns_when_both_sides_are_same_run():
    path = write_log("a.eval", [1])
    assert "the same run" in render(compare(path, path))


def test_token_ratio_is_shown_when_solver_differs_and_not_when_model_does():
    @solver
    def generate_twice():
        async def solve(state, generate):
            await get_model().generate(state.messages)
            return await generate(state)

        return solve

    baseline = run_eval(create_small_task()).location
    other_solver = run_eval(create_small_task(), solver=generate_twice()).location
    other_model = run_eval(create_small_task(), "mrcr/random-needle").location
    assert "B read 2 times" in render(compare(baseline, other_solver))
    assert "B read" not in render(compare(baseline, other_model))
