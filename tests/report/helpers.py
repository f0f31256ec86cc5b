"""Small tasks, synthetic logs with chosen scores, and parsers for report output."""

import csv
import io
import json
import math
from uuid import uuid4

from inspect_ai.log import (
    EvalConfig,
    EvalDataset,
    EvalError,
    EvalLog,
    EvalPlan,
    EvalSample,
    EvalSpec,
    write_eval_log,
)
from inspect_ai.model import ModelUsage
from inspect_ai.scorer import Score
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import think

from inspect_mrcr import fresh_mrcr, read_results, render
from inspect_mrcr.bins import BINS_BY_LABEL
from inspect_mrcr.report.plots.catalog import PLOTS
from inspect_mrcr.stats.likelihood import NOT_MEASURED, Measurement
from tests.support.paths import REPOSITORY
from tests.support.providers import Reply
from tests.support.running import find_row, run_cli, run_eval

EXAMPLE_LOGS = REPOSITORY / "logs" / "examples"
# Logs of format 2, from SmolLM2 and from a copy of it with a 512-token attention window.
SMOLLM2_LOGS = REPOSITORY / "logs" / "smollm2"
OFFICIAL_PROVENANCE = {
    "dataset": "openai_mrcr_v2",
    "revision": "f4c69fae7cf81f7ca26b9fee34b392a50f6b8a1d",
    "official": True,
    "grader": "openai",
    "dialect": "openai",
}
FILE_DELIVERY = {"delivery": "file", "official": False}
LIKELIHOOD_OVERFLOW = {"score": "overflow", "value": dict(NOT_MEASURED)}


def create_small_task(**arguments):
    return fresh_mrcr(**{"needles": 2, "bins": "8k", "per_cell": 3, **arguments})


def run_eval_with_tool():
    return run_eval(create_small_task(), solver=[use_tools(think()), generate()])


def create_failing_script(rows, failing_rows):
    """Return a server script that answers `rows` correctly, but rejects `failing_rows`."""

    def get_reply(call):
        row = find_row(call, rows)
        if row in failing_rows:
            return Reply(status=400, error={"message": "No."})
        return Reply(row["answer"])

    return get_reply


def run_gate(path_a, path_b, max_drop, *arguments):
    return run_cli("compare", path_a, path_b, f"--max-drop={max_drop}", *arguments)


def read_csv_report(*arguments):
    result = run_cli("report", *arguments, "--format=csv")
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def render_logs(format="table", path="logs", details=False):
    return render(read_results(path), format, details=details)


def read_run_json(path="logs"):
    """Return the JSON record of the only run at `path`."""
    (table,) = json.loads(render_logs("json", path))["tables"]
    (run,) = table["runs"]
    return run


def find_markdown_rows(text, prefix):
    """Return the cells of each Markdown table row whose first cell starts with `prefix`."""
    rows = [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows if row[0].startswith(prefix)]


def read_run_names(path="logs"):
    """Return the names of the runs in each table."""
    return [[run.name for run in group.runs] for group in read_results(path).tables]


def create_figure(plot_name, **options):
    results = read_results("logs", **options)
    return PLOTS[plot_name].create_figure(results, *results.tables)


def get_footnote(figure):
    return figure.texts[0].get_text()


def create_likelihood_sample(bits_per_byte, needles_only_bits=1):
    """Return a `write_log` item for likelihood mode, with a 100-byte passage.

    The loss is 5 bits per byte with only the question, and `needles_only_bits` with only the
    needles. So by default, recovery is 1 if `bits_per_byte` is 1, and 0 if it is 5.
    """
    nats_per_bit_per_byte = 100 * math.log(2)
    measurement = Measurement(
        whole=bits_per_byte * nats_per_bit_per_byte,
        needles_only=needles_only_bits * nats_per_bit_per_byte,
        question_only=5 * nats_per_bit_per_byte,
        tokens=25,
        bytes=100,
        choice=1 / (1 + bits_per_byte),
    )
    return {"score": 0, "outcome": "measured", "value": measurement.value}


def write_likelihood_log(path, scores):
    return write_log(path, scores, needles=2, provenance={"mode": "likelihood", "official": False})


def write_log(
    path,
    scores,
    model="lab/m",
    label=None,
    time="09:00",
    version="1-A",
    needles=8,
    provenance=None,
    steps=(),
    task_size=None,
    **spec_fields,
):
    """Write a log without running an eval, and return its path.

    Args:
        scores: A list with one item for each sample in the bin `8k`, or a dict of such lists by bin
            label. An item is a score from 0 to 1, "overflow" (the prompt did not fit in the context
            window), "error" or "not_run". It can also be a dict with one of those under `score`.
            The dict may also have the sample's `ordinal`, `depth` and `usage`, further `metadata`
            (None for no metadata at all), the score's `value`, and any field of the score's
            metadata.
        model: The model's name. Tables and plots show the default, `lab/m`, as `m`.
        time: The start time as `HH:MM`, which orders the logs.
        version: The task version.
        provenance: Fields that override `OFFICIAL_PROVENANCE`.
        steps: The solver steps of the log's plan.
        task_size: The task's sample count before `--limit`. By default, it is that of `scores`.
        **spec_fields: Fields that override those of the log's `EvalSpec`.
    """
    scores_by_bin = scores if isinstance(scores, dict) else {"8k": scores}
    scores_by_id = {
        f"{needles}n-{bin_label}-{index:08x}": (bin_label, score)
        for bin_label, bin_scores in scores_by_bin.items()
        for index, score in enumerate(bin_scores)
    }
    samples = [
        _create_sample(sample_id, needles, bin_label, score, model)
        for sample_id, (bin_label, score) in scores_by_id.items()
        if score != "not_run"
    ]
    default_fields = {
        "created": f"2026-01-05T{time}:00+00:00",
        "task": "inspect_mrcr/openai_mrcr_v2",
        "task_id": uuid4().hex,
        "task_version": version,
        "dataset": EvalDataset(
            samples=task_size or len(scores_by_id), sample_ids=list(scores_by_id)
        ),
        "model": model,
        "config": EvalConfig(),
        "metadata": {"mrcr": OFFICIAL_PROVENANCE | (provenance or {}), "label": label},
    }
    spec = EvalSpec(**default_fields | spec_fields)
    log = EvalLog(status="success", eval=spec, plan=EvalPlan(steps=steps), samples=samples)
    write_eval_log(log, str(path))
    return str(path)


def _create_sample(sample_id, needles, bin_label, item, model):
    fields = dict(item) if isinstance(item, dict) else {"score": item}
    score, extra_metadata = fields.pop("score"), fields.pop("metadata", {})
    metadata = {
        "needles": needles,
        "bin": bin_label,
        "tokens": BINS_BY_LABEL[bin_label] * 3 // 4,
        "conversation": sample_id,
        "group": sample_id,
        "ordinal": fields.pop("ordinal", 1),
        "depth": fields.pop("depth", 0.5),
        "prefix": "abc",
        "grader": "openai",
    }
    sample = EvalSample(
        id=sample_id,
        epoch=1,
        uuid=uuid4().hex,
        input="?",
        target="!",
        metadata={} if extra_metadata is None else metadata | extra_metadata,
        model_usage={model: ModelUsage(**fields.pop("usage", {}))},
    )
    if score == "error":
        sample.error = EvalError(message="No.", traceback="", traceback_ansi="")
        return sample
    is_within_window = score != "overflow"
    match_ratio = float(score) if is_within_window else 0.0
    outcome = (
        "overflow" if not is_within_window else "exact" if match_ratio == 1 else "wrong_needle"
    )
    values = {
        "match_ratio": match_ratio,
        "exact": int(match_ratio == 1),
        "lenient": match_ratio,
        "fit": int(is_within_window),
    }
    value = fields.pop("value", values)
    score_metadata = {"outcome": outcome, "tools_offered": [], **fields}
    sample.scores = {"mrcr": Score(value=value, metadata=score_metadata)}
    return sample
