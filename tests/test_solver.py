"""`load_conversation` and `mrcr_solver`: which messages reach the model, the scorer and the log."""

import json

import pytest
from inspect_ai import Task, task_with
from inspect_ai.log import read_eval_log, read_eval_log_sample_summaries
from inspect_ai.model import ModelOutput, ModelUsage
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import chain, generate, solver

from inspect_mrcr import mrcr, mrcr_solver, openai_mrcr_v2
from tests.support.providers import Reply, ScriptedServer, make_error_reply
from tests.support.running import (
    create_perfect_script,
    find_row,
    get_metrics,
    get_outcomes,
    get_scores,
    run_eval,
    run_inspect,
)
from tests.support.synthetic_data import get_row_messages, make_openai_row, save_rows


@solver
def record_message_count():
    """Store the number of messages in the sample's metadata."""

    async def solve(state, generate):
        state.metadata["message_count"] = len(state.messages)
        return state

    return solve


@scorer(metrics=[mean()])
def count_messages():
    """Score a sample with its number of messages."""

    async def score(state, target):
        return Score(value=len(state.messages))

    return score


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param({}, id="default"),
        pytest.param({"solver": generate()}, id="generate"),
        pytest.param({"solver": chain(mrcr_solver(), record_message_count())}, id="after solver"),
        pytest.param(
            {"solver": mrcr_solver(chain(record_message_count(), generate()))}, id="inner"
        ),
        pytest.param({"setup": record_message_count()}, id="setup"),
        pytest.param({"setup": None}, id="no setup"),
    ],
)
def test_conversation_reaches_every_solver_scorer_and_log(overrides, data, rows):
    task = task_with(openai_mrcr_v2(data=data), scorer=[count_messages(), mrcr()], **overrides)
    with ScriptedServer(create_perfect_script(rows)).serve() as server:
        log = run_eval(task, **server.get_eval_options())
    assert sorted(call.messages for call in server.calls) == sorted(map(get_row_messages, rows))

    samples = read_eval_log(log.location).samples
    logged_conversations = [
        [(message.role, message.text) for message in sample.messages] for sample in samples
    ]
    expected = [[*get_row_messages(row), ("assistant", row["answer"])] for row in rows]
    assert sorted(logged_conversations) == sorted(expected)
    # Each prompt has 74 messages: the few-shot examples, 36 turns of two messages, and the
    # question. The scorer also sees the reply.
    assert {sample.scores["count_messages"].value for sample in samples} == {75}
    assert all(sample.metadata.get("message_count", 74) >= 74 for sample in samples)


def test_load_conversation_runs_first_and_keeps_data_out_of_plan_and_summaries(data):
    output = ModelOutput.from_content("model", "No idea.")
    output.usage = ModelUsage()
    model_args = {"custom_outputs": [output] * 4}
    log = run_eval(openai_mrcr_v2(data=data), "mockllm/model", model_args=model_args)
    assert [(step.solver, step.params_passed) for step in log.plan.steps] == [
        ("inspect_mrcr/load_conversation", {}),
        ("inspect_mrcr/mrcr_solver", {}),
    ]
    for summary in read_eval_log_sample_summaries(log.location):
        assert summary.input.startswith("Prepend ")
        assert len(json.dumps(summary.metadata)) < 1000


def test_conversation_is_sent_when_solver_flag_replaces_solver(data, rows):
    with ScriptedServer(create_perfect_script(rows)).serve() as server:
        flags = [
            "-T",
            f"data={data}",
            "--solver=generate",
            "--system-message=Hi",
            *server.get_cli_flags(),
        ]
        assert run_inspect("eval", "inspect_mrcr/openai_mrcr_v2", *flags).returncode == 0
    expected = [[("system", "Hi"), *get_row_messages(row)] for row in rows]
    assert sorted(call.messages for call in server.calls) == sorted(expected)


def test_mrcr_solver_fails_before_any_call_when_setup_is_missing(data, rows):
    task = Task(openai_mrcr_v2(data=data).dataset, solver=mrcr_solver(), scorer=mrcr())
    with ScriptedServer(create_perfect_script(rows)).serve() as server:
        log = run_eval(task, **server.get_eval_options())
    assert log.status == "error"
    assert server.calls == []
    assert "setup=task.setup" in log.error.message


def test_samples_have_no_score_when_setup_is_missing_with_other_solver(data):
    log = run_eval(Task(openai_mrcr_v2(data=data).dataset, solver=generate(), scorer=mrcr()))
    assert log.status == "error"
    assert set(get_outcomes(log)) == {None}


def test_custom_task_sends_conversations_when_it_reuses_setup(data, rows):
    task = openai_mrcr_v2(data=data)
    custom_task = Task(task.dataset, setup=task.setup, solver=mrcr_solver(), scorer=mrcr())
    with ScriptedServer(create_perfect_script(rows)).serve() as server:
        assert get_outcomes(run_eval(custom_task, **server.get_eval_options())) == ["exact"] * 4


def test_sample_is_scored_without_call_when_it_exceeds_context_window(tmp_path):
    rows = [make_openai_row(0), make_openai_row(1, pairs=80)]
    task = openai_mrcr_v2(data=save_rows(tmp_path / "rows.parquet", rows), context_window="8k")
    with ScriptedServer(lambda call: Reply(rows[0]["answer"])).serve() as server:
        log = run_eval(task, **server.get_eval_options())
    assert len(server.calls) == 1
    fit_by_bin = {
        sample.metadata["bin"]: sample.scores["mrcr"].value["fit"] for sample in log.samples
    }
    assert fit_by_bin == {"8k": 1, "16k": 0}
    metrics = get_metrics(log)
    assert metrics["mean"] == 0.5
    assert metrics["mean_fit"] == 1
    assert metrics["coverage"] == 0.5


@pytest.mark.parametrize(("status", "custom_solver"), [(400, None), (500, None), (500, generate())])
def test_opening_turns_are_joined_when_server_requires_alternating_roles(
    status, custom_solver, data, rows
):
    def respond(call):
        second_role, _ = call.messages[1]
        if second_role == "user":
            return make_error_reply("Conversation roles must alternate", status)
        return Reply(find_row(call, rows)["answer"])

    with ScriptedServer(respond).serve() as server:
        task = openai_mrcr_v2(data=data)
        log = run_eval(task, **server.get_eval_options(), solver=custom_solver, max_samples=1)
    assert get_outcomes(log) == ["exact"] * 4
    assert all(score.metadata["joined_turns"] for score in get_scores(log).values())
    # Only the first request of the run is rejected, so the 4 samples make 5 calls.
    assert len(server.calls) == 5
    for call in server.calls[1:]:
        (_, preamble), (_, request), *later_messages = get_row_messages(find_row(call, rows))
        assert call.messages == [("user", f"{preamble}\n{request}"), *later_messages]
