"""The solver and the scorer on samples that a user wrote, with no MRCR metadata."""

import pytest
from inspect_ai import Task, score
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser
from inspect_ai.solver import generate, system_message

from inspect_mrcr import mrcr, mrcr_solver
from tests.support.inference import InferenceServer
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import (
    create_perfect_script,
    find_row,
    get_metrics,
    get_outcomes,
    get_scores,
    run_eval,
)
from tests.support.synthetic_data import get_row_messages, make_google_rows

MESSAGE_TYPES = {"user": ChatMessageUser, "assistant": ChatMessageAssistant}


def make_sample(row, **fields):
    messages = [MESSAGE_TYPES[role](content=text) for role, text in get_row_messages(row)]
    return Sample(input=messages, target=row["answer"], **fields)


def run_samples(samples, server, solver=None):
    with server.serve():
        task = Task(samples, solver=solver or mrcr_solver(), scorer=mrcr())
        return run_eval(task, **server.get_eval_options())


@pytest.mark.parametrize("solver", [mrcr_solver, generate])
def test_scorer_grades_and_diagnoses_samples_without_metadata(solver, rows):
    def fail_first_row(call):
        row = find_row(call, rows)
        return Reply("No idea." if row is rows[0] else row["answer"])

    log = run_samples(list(map(make_sample, rows)), ScriptedServer(fail_first_row), solver())
    assert get_outcomes(log) == ["other", "exact", "exact", "exact"]
    # `needle_given` is the ordinal of the needle that a reply copies. The rows ask for 1, 2, 1, 2.
    assert [item.metadata["needle_given"] for item in get_scores(log).values()] == [None, 2, 1, 2]
    assert [sample.metadata for sample in log.samples] == [{}] * 4
    metrics = get_metrics(log)
    assert metrics["mean"] == 0.75
    assert metrics["stderr"] == pytest.approx(0.25)
    # The samples have no bins, so there is no cell metric such as "2n-8k".
    assert [name for name in metrics if name[0].isdigit()] == []
    rescored_log = score(
        read_eval_log(log.location), mrcr(), model="mockllm/model", action="overwrite"
    )
    assert get_scores(rescored_log) == get_scores(log)


def test_scorer_uses_google_grader_for_question_in_google_wording():
    rows = list(make_google_rows(0))
    samples = [Sample(input=row["queries"], target=row["answer"]) for row in rows]
    server = ScriptedServer(lambda call: Reply(f"Sure: {find_row(call, rows)['answer']}"))
    log = run_samples(samples, server)
    assert get_metrics(log)["mean"] == 1
    assert len({item.metadata["conversation"] for item in get_scores(log).values()}) == 1


def test_scorer_ignores_unrelated_metadata_with_same_keys(rows):
    sample = make_sample(rows[0], metadata={"bin": 3, "needles": "two", "source": "my notes"})
    log = run_samples([sample], ScriptedServer(create_perfect_script(rows)))
    assert get_outcomes(log) == ["exact"]


@pytest.mark.parametrize(
    ("on_overflow", "outcome"), [("reject", "overflow"), ("truncate", "truncated")]
)
def test_scorer_detects_overflow_of_sample_without_metadata(on_overflow, outcome, rows):
    log = run_samples([make_sample(rows[0])], InferenceServer(window=2048, on_overflow=on_overflow))
    assert get_outcomes(log) == [outcome]


@pytest.mark.parametrize(("grader", "expected"), [("openai", 0), ("google", 1)])
def test_scorer_uses_prefix_and_grader_in_metadata_for_unknown_wording(grader, expected):
    metadata = {"prefix": "abcdef123456", "grader": grader}
    sample = Sample("Repeat the poem.", target="abcdef123456A poem.", metadata=metadata)
    log = run_samples([sample], ScriptedServer(lambda call: Reply("So: abcdef123456A poem.")))
    assert get_metrics(log)["mean"] == expected


def test_solver_fails_before_any_call_when_prefix_is_unknown():
    server = ScriptedServer(lambda call: Reply("Hi"))
    log = run_samples([Sample("Hello", target="Hi")], server)
    assert log.status == "error"
    assert "prefix=None" in log.error.message
    assert server.calls == []


def test_solver_fails_before_any_call_when_google_target_lacks_prefix():
    row = next(make_google_rows(0))
    # Google's prefixes have 12 characters.
    prefix, passage = row["answer"][:12], row["answer"][12:]
    server = ScriptedServer(lambda call: Reply(row["answer"]))
    log = run_samples([Sample(row["queries"], target=passage)], server)
    assert log.status == "error"
    assert prefix in log.error.message
    assert server.calls == []


@pytest.mark.parametrize("container", [list, tuple])
def test_solver_runs_each_step_when_given_a_sequence(container, rows):
    server = ScriptedServer(create_perfect_script(rows))
    solver = mrcr_solver(container([system_message("Be exact."), generate()]))
    log = run_samples([make_sample(rows[0])], server, solver)
    assert get_outcomes(log) == ["exact"]
    assert server.calls[0].messages == [("system", "Be exact."), *get_row_messages(rows[0])]


def test_solver_records_overflow_without_error_when_given_a_list_of_steps(rows):
    server = InferenceServer(window=2048, on_overflow="reject")
    log = run_samples([make_sample(rows[0])], server, mrcr_solver([generate()]))
    assert log.status == "success"
    assert get_outcomes(log) == ["overflow"]
