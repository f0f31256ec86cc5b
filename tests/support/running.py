"""Helpers that run evals and commands, and read values from their logs."""

import subprocess
import sys
from pathlib import Path

import inspect_ai
import tiktoken
from click.testing import CliRunner
from inspect_ai.log import read_eval_log

from inspect_mrcr import conversations, google_mrcr_v2, mrcr, openai_mrcr_v2
from inspect_mrcr.cli import main
from inspect_mrcr.samples import read_task_samples
from tests.support.providers import Reply, ScriptedServer
from tests.support.synthetic_data import make_google_rows, save_rows

INSPECT = str(Path(sys.executable).with_name("inspect"))


def run_eval(task, model="mrcr/oracle", **options):
    """Run one task in this process, and return its log."""
    return inspect_ai.eval(task, model=model, **options)[0]


def run_first_sample(data, script, provider="openai-api", **options):
    """Run the first sample of `openai_mrcr_v2(data=data)` on a scripted server; return the log.

    `script` is a `ScriptedServer` script, or the `Reply` to every call.
    """
    with ScriptedServer(script if callable(script) else lambda call: script).serve() as server:
        return run_eval(
            openai_mrcr_v2(data=data), limit=1, **server.get_eval_options(provider) | options
        )


def rescore_log(log):
    """Read `log` from its file, and return it scored again without access to the model."""
    stored_log = read_eval_log(log.location)
    return inspect_ai.score(stored_log, mrcr(), model="mockllm/model", action="overwrite")


def run_inspect(*arguments):
    """Run the `inspect` command in a subprocess, and return the `CompletedProcess`."""
    command = [INSPECT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def run_cli(*arguments):
    """Run the `inspect-mrcr` command in this process, and return click's `Result`."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def get_metrics(log):
    """Return the value of each metric, by name."""
    return {
        name: metric.value for score in log.results.scores for name, metric in score.metrics.items()
    }


def get_scores(log):
    """Return each sample's `mrcr` score by sample id. A sample without a score has None."""
    return {sample.id: (sample.scores or {}).get("mrcr") for sample in log.samples}


def get_outcomes(log):
    """Return each sample's outcome, such as "exact", or None for a sample without a score."""
    return [score and score.metadata["outcome"] for score in get_scores(log).values()]


def get_score_metadata(log):
    """Return the metadata of the first sample's `mrcr` score."""
    return log.samples[0].scores["mrcr"].metadata


def get_error_message(log):
    """Return the error message of the first sample."""
    return log.samples[0].error.message


def get_error_cause(sample):
    """Return the cause in the validation result that a failed sample stores."""
    return sample.store["mrcr:verdict"]["result"]["cause"]


def load_prompts(task):
    """Return the role and text of each message of each sample, by sample id."""
    return {
        sample.id: [(message["role"], message["content"]) for message in sample.messages]
        for sample in conversations(task)
    }


def load_passages(task):
    """Return the passages of the first sample's conversation, in order."""
    prompt = read_task_samples(task).specs[0].load()
    return [located_turn.turn.text for located_turn in prompt.turns]


def _get_identifying_text(row):
    """Return text that only this row's prompt contains, for a row of either publisher.

    For Google that is the question, in `view_ops`. For OpenAI it is the start of the question.
    """
    return row.get("view_ops") or f"Prepend {row['random_string_to_prepend']} "


def find_row(call, rows):
    """Return the row whose question `call` contains."""
    return next(row for row in rows if _get_identifying_text(row) in call.text)


def create_perfect_script(rows):
    """Return a `ScriptedServer` script that gives each row's correct answer."""
    return lambda call: Reply(find_row(call, rows)["answer"])


def create_shared_task(tmp_path, **row_options):
    """Return a `google_mrcr_v2` task whose samples share one conversation, and its rows."""
    rows = list(make_google_rows(0, **row_options))
    return google_mrcr_v2(needles=2, data=save_rows(tmp_path / "rows.csv", rows)), rows


def count_call_tokens(call):
    """Return the `o200k_base` token count of the messages in `call`."""
    encode = tiktoken.get_encoding("o200k_base").encode_ordinary
    return sum(len(encode(text)) for _, text in call.messages)
