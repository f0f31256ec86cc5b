import re

import pytest
from inspect_ai import score
from inspect_ai.log import read_eval_log, write_eval_log

from inspect_mrcr import mrcr, read_results, render
from tests.report.helpers import (
    EXAMPLE_LOGS,
    SMOLLM2_LOGS,
    read_csv_report,
    read_run_json,
    write_log,
)
from tests.support.running import get_metrics


@pytest.mark.parametrize("name", ["oracle-16k", "oracle-48k", "random-needle"])
def test_format_1_log_reports_and_rescores_to_stored_metrics(name):
    path = EXAMPLE_LOGS / f"{name}.eval"
    log = read_eval_log(path)
    rescored = score(log, mrcr(), model="mockllm/model", action="overwrite")
    assert get_metrics(rescored) == pytest.approx(get_metrics(log))
    values = {(row.statistic, row.bin): row.value for row in read_results(path).figures}
    assert values["auc", "64k"] == pytest.approx(get_metrics(log)["4n-auc-64k"])


@pytest.mark.parametrize("mode", ["chat", "likelihood"])
def test_format_2_log_rescores_to_stored_metrics(mode):
    log = read_eval_log(SMOLLM2_LOGS / f"{mode}.eval")
    metrics = get_metrics(score(log, mrcr(), model="mockllm/model", action="overwrite"))
    # Choice, recovery and the intervals of likelihood mode were redefined after format 2.
    expected = {
        name: value
        for name, value in get_metrics(log).items()
        if not re.search("choice|recovery|-ci_", name)
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert not any("choice" in name for name in metrics)


def test_format_1_log_has_own_table_when_provenance_is_missing():
    log = read_eval_log(EXAMPLE_LOGS / "random-needle.eval")
    log.eval.metadata = {"team": "x"}
    write_eval_log(log, "logs/x.eval")
    results = read_results("logs", EXAMPLE_LOGS / "oracle-16k.eval")
    recorded, inferred = sorted(results.tables, key=lambda group: group.runs[0].name)
    assert inferred.find_differences(recorded).keys() == {"revision", "pool"}
    assert len(inferred.runs[0].scored) == 32
    assert "revision is unknown" in render(results)


def test_needle_given_is_parsed_from_explanation_in_format_1_log():
    path = EXAMPLE_LOGS / "random-needle.eval"
    counts = read_run_json(path)["needles_given"]
    correct_count = sum(count["replies"] for count in counts if count["asked"] == count["given"])
    # The log has 32 samples, and `exact` is the fraction that copied the correct needle.
    assert correct_count == 32 * get_metrics(read_eval_log(path, header_only=True))["exact"]
    assert {"needles": 4, "asked": 3, "given": 1, "replies": 4} in counts


def test_graded_sample_is_kept_when_other_samples_have_higher_token_ratios():
    def create_sample(sent_tokens, reported_tokens):
        return {"score": 1, "share_sent": 1, "token_counts": [sent_tokens, reported_tokens, False]}

    short_samples = [
        create_sample(sent_tokens, round(1.15 * sent_tokens))
        for sent_tokens in range(4500, 8000, 300)
    ]
    write_log("a.eval", {"8k": short_samples, "16k": [create_sample(11_900, 12_000)]})
    assert [row["value"] for row in read_csv_report("a.eval")[:2]] == ["1.0", "1.0"]
