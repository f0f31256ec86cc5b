"""What the five tasks have in common, and how they behave under `task_with`."""

import inspect
import re
import subprocess
import sys
from importlib.resources import files

import pytest
import yaml
from inspect_ai import Task, score, task_with
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, system_message
from inspect_ai.util import EarlyStop

import inspect_mrcr
from inspect_mrcr import ParameterError, fresh_mrcr, mrcr, mrcr_solver, read_results
from tests.support.completions import CompletionsServer
from tests.support.inference import InferenceServer
from tests.support.running import get_outcomes, run_eval

# `eval.yaml` declares the package's tasks and their version.
EVAL_MANIFEST = yaml.safe_load(files("inspect_mrcr").joinpath("eval.yaml").read_text())
TASK_NAMES = [task["name"] for task in EVAL_MANIFEST["tasks"]]


class SkipFirstSample:
    """An `EarlyStopping` that a user could write."""

    async def start_task(self, task, samples, epochs):
        self.skipped_id = samples[0].id
        return "skip_first"

    async def schedule_sample(self, id, epoch):
        return EarlyStop(id=id, epoch=epoch) if id == self.skipped_id else None

    async def complete_sample(self, id, epoch, scores):
        pass

    async def complete_task(self):
        return {}


def count_state_changes(log):
    return sum(len(event.changes) for event in log.samples[0].events if event.event == "state")


@pytest.mark.parametrize("name", TASK_NAMES)
def test_task_accepts_common_parameters(name):
    parameters = inspect.signature(getattr(inspect_mrcr, name)).parameters
    assert {"bins", "per_cell", "context_window", "usable_at", "mode", "control"} <= {*parameters}


def test_public_function_documents_each_argument():
    public_objects = [getattr(inspect_mrcr, name) for name in inspect_mrcr.__all__]
    # The other tasks' docstrings refer to these two docstrings for the shared parameters.
    task_docs = inspect_mrcr.openai_mrcr_v2.__doc__ + fresh_mrcr.__doc__
    undocumented_parameters = [
        (function.__name__, name)
        for function in filter(inspect.isfunction, public_objects)
        for name in inspect.signature(function).parameters
        # The name must start a line, so that `other_name: ` does not count as documenting `name`.
        if not re.search(
            rf"^ *\*{{0,2}}{name}: ",
            task_docs if function.__name__ in TASK_NAMES else function.__doc__,
            re.MULTILINE,
        )
    ]
    assert undocumented_parameters == []


@pytest.mark.parametrize(
    ("mode", "solver_name"), [("complete", "mrcr_completion"), ("likelihood", "mrcr_likelihood")]
)
def test_log_records_version_from_eval_yaml_and_solver_for_mode(mode, solver_name):
    with CompletionsServer("vllm").serve() as server:
        log = run_eval(
            fresh_mrcr(needles=2, bins="2k", per_cell=1, mode=mode), **server.get_eval_options()
        )
    assert log.eval.task_version == EVAL_MANIFEST["version"]
    assert log.plan.steps[-1].solver == f"inspect_mrcr/{solver_name}"


def test_task_has_only_attributes_of_plain_task():
    task = fresh_mrcr(needles=2, bins="2k", per_cell=1)
    public_names = {name for name in vars(task) if not name.startswith("__")}
    assert public_names == set(vars(Task(task.dataset)))


@pytest.mark.parametrize("options", [{}, {"retry_on_error": 1}, {"log_samples": False}], ids=str)
@pytest.mark.parametrize(
    ("solver", "scorer"), [(generate, None), (generate, includes), (mrcr_solver, mrcr)]
)
def test_lazy_dataset_fails_before_any_call_without_setup(solver, scorer, options):
    # A task's samples are lazy: each holds only its question until the setup step loads the rest.
    task = Task(
        fresh_mrcr(needles=2, bins="2k", per_cell=2).dataset,
        solver=solver(),
        scorer=scorer and scorer(),
    )
    with InferenceServer().serve() as server:
        log = run_eval(task, **server.get_eval_options(), **options, max_retries=0)
    assert log.status == "error"
    assert server.calls == []
    # The error recommends the dataset functions, whose samples need no setup step.
    for name in ("load_openai_dataset", "load_google_dataset", "generate_dataset"):
        assert name in log.error.message


def test_report_shows_control_of_dataset_when_task_with_replaces_dataset():
    dataset = fresh_mrcr(needles=2, bins="2k", per_cell=2, seed=1, control="reshuffled").dataset
    log = run_eval(task_with(fresh_mrcr(needles=2, bins="2k", per_cell=1), dataset=dataset))
    assert get_outcomes(log) == ["exact"] * 2
    assert {row.control for row in read_results(log.location).figures} == {"reshuffled"}


def test_file_delivery_dataset_gets_no_score_without_its_setup_step():
    dataset = fresh_mrcr(needles=2, bins="2k", per_cell=1, delivery="file").dataset
    log = run_eval(task_with(fresh_mrcr(needles=2, bins="2k", per_cell=1), dataset=dataset))
    assert log.status == "error"
    assert get_outcomes(log) == [None]


def test_replacing_setup_removes_user_steps_and_keeps_builtin_step():
    task = task_with(fresh_mrcr(needles=2, bins="2k", per_cell=1), setup=system_message("First"))
    with InferenceServer().serve() as server:
        log = run_eval(task_with(task, setup=system_message("Second")), **server.get_eval_options())
    assert get_outcomes(log) == ["exact"]
    assert [text for role, text in server.calls[0].messages if role == "system"] == ["Second"]


@pytest.mark.parametrize("early_stopping", [SkipFirstSample(), None])
def test_replacing_early_stopping_raises_when_usable_at_is_set(early_stopping):
    # `usable_at` is implemented as the task's `early_stopping`. Any new value, including None,
    # would remove that implementation, and the run would silently send every sample.
    with pytest.raises(ParameterError, match="usable_at"):
        task_with(
            fresh_mrcr(needles=2, bins="2k", per_cell=2, usable_at=0.8),
            early_stopping=early_stopping,
        )


def test_custom_early_stopping_skips_sample_when_usable_at_is_not_set():
    task = task_with(fresh_mrcr(needles=2, bins="2k", per_cell=3), early_stopping=SkipFirstSample())
    log = run_eval(task)
    assert get_outcomes(log) == ["exact"] * 2
    assert [stop.id for stop in log.results.early_stopping.early_stops] == [task.dataset[0].id]


def test_default_solver_logs_conversation_without_a_state_change_for_each_message():
    default_log, custom_log = (
        run_eval(fresh_mrcr(needles=2, bins="32k", per_cell=1), solver=solver)
        for solver in (None, generate())
    )
    message_count = len(custom_log.samples[0].messages)
    assert len(default_log.samples[0].messages) == message_count
    # 30 is an arbitrary bound, above the default solver's few changes and below the message count.
    assert count_state_changes(default_log) < 30 < message_count <= count_state_changes(custom_log)


@pytest.mark.parametrize(
    ("server_token_ratio", "window_to_sample_ratio", "expected_outcome"),
    [
        pytest.param(1, 2, "exact", id="complete prompt"),
        # The server truncates the prompt, but the token count that it reports is so close to the
        # local count that only a probe can detect the truncation.
        pytest.param(1.1, 0.9, "truncated", id="slightly truncated prompt"),
    ],
)
def test_unscored_run_keeps_conversation_and_probe_result(
    server_token_ratio, window_to_sample_ratio, expected_outcome
):
    task = fresh_mrcr(needles=2, bins="4k", per_cell=1)
    window_tokens = int(task.dataset[0].metadata["tokens"] * window_to_sample_ratio)
    with InferenceServer(ratio=server_token_ratio, window=window_tokens).serve() as server:
        log = read_eval_log(run_eval(task, **server.get_eval_options(), score=False).location)
    # The log has the prompt's messages and the reply.
    assert len(log.samples[0].messages) == len(server.calls[0].messages) + 1
    assert get_outcomes(score(log, mrcr(), model="mockllm/model")) == [expected_outcome]


def test_entry_point_imports_at_most_40_modules_of_package():
    script = (
        "import sys, inspect_mrcr._registry\n"
        "print(sum(name.startswith('inspect_mrcr') for name in sys.modules))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script])) <= 40
