"""`delivery=file` and `tools=code`, which put the conversation in a file in the sandbox."""

import json

import pytest
from inspect_ai.agent import AgentSubmit, agent, agent_bridge, react
from inspect_ai.log import read_eval_log
from inspect_ai.model import get_model
from inspect_ai.tool import bash, python
from inspect_ai.util import SandboxUnavailableError, sandbox
from inspect_ai.util._sandbox.local import LocalSandboxEnvironment
from openai import AsyncOpenAI

from inspect_mrcr import (
    conversations,
    fresh_mrcr,
    google_mrcr_v2,
    michelangelo_mrcr,
    mrcr_solver,
    openai_mrcr_v1,
    openai_mrcr_v2,
    read_results,
)
from inspect_mrcr.errors import ParameterError
from tests.support.file_agent import answer_from_file, generate_answer_code
from tests.support.inference import InferenceServer
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import (
    get_error_message,
    get_metrics,
    get_outcomes,
    get_score_metadata,
    get_scores,
    rescore_log,
    run_cli,
    run_eval,
    run_inspect,
)
from tests.support.synthetic_data import (
    get_row_messages,
    make_google_rows,
    make_openai_row,
    save_rows,
)


def create_file_task(**overrides):
    """Return a task with `delivery=file` that by default has one sample in the 8k bin."""
    return fresh_mrcr(**{"needles": 2, "bins": "8k", "per_cell": 1, **overrides}, delivery="file")


def run_in_sandbox(task, server=None, **options):
    """Run `task` in a local sandbox, on `server` or else the oracle, and return the log."""
    return run_eval(
        task, **(server.get_eval_options() if server else {}), sandbox="local", **options
    )


def make_bash_call(command):
    """Return a `Reply` that calls the `bash` tool."""
    return Reply(tool=("bash", {"command": command}))


def create_bash_script(command, final_text="No idea."):
    """Return a server script that runs `command`, and then replies with `final_text`."""
    return lambda call: (
        Reply(final_text) if call.messages[-1][0] == "tool" else make_bash_call(command)
    )


@pytest.mark.parametrize("publisher", ["openai", "google"])
def test_code_tools_read_file_that_equals_prompt(publisher, tmp_path):
    if publisher == "openai":
        row, create_task, file_name = make_openai_row(0), openai_mrcr_v2, "conversation.json"
        expected_messages = get_row_messages(row)
    else:
        row, create_task, file_name = next(make_google_rows(0)), google_mrcr_v2, "conversation.txt"
        expected_messages = [("user", row["queries"])]
    task = create_task(needles=2, data=save_rows(tmp_path / "rows.parquet", [row]), tools="code")
    assert task.sandbox.type == "docker"
    assert task.sandbox.config.services["default"].network_mode == "none"

    script = create_bash_script(f"cp {file_name} '{tmp_path}/copy'", row["answer"])
    with ScriptedServer(script).serve() as server:
        log = run_in_sandbox(task, server)
    first_call = server.calls[0]
    assert first_call.messages == expected_messages
    assert all(file_name in tool["function"]["description"] for tool in first_call.body["tools"])
    file_text = (tmp_path / "copy").read_text()
    if publisher == "openai":
        assert get_row_messages({"prompt": file_text}) == expected_messages
    else:
        assert file_text == row["queries"]
    assert get_score_metadata(log)["tools_offered"] == ["bash", "python"]
    assert log.eval.metadata["mrcr"]["tools"] == "code"
    assert get_metrics(log)["mean"] == 1


def test_file_delivery_sends_only_file_name_and_question(data, rows, tmp_path):
    task = openai_mrcr_v2(data=data, delivery="file")
    assert task.sandbox.config.services["default"].network_mode == "none"
    script = create_bash_script(f"cp conversation.json '{tmp_path}/copy'")
    with ScriptedServer(script).serve() as server:
        log = run_in_sandbox(task, server, limit=1)
    (row,) = (row for row in rows if row["answer"] == log.samples[0].target)
    ((role, text),) = server.calls[0].messages
    introduction, question = text.split("\n\n")
    assert (role, question) == get_row_messages(row)[-1]
    assert "conversation.json" in introduction
    assert ". " not in introduction, "The introduction must be one sentence."
    assert get_row_messages({"prompt": (tmp_path / "copy").read_text()}) == get_row_messages(row)
    assert get_score_metadata(log)["share_sent"] == 0
    assert get_score_metadata(log)["answer_seen"] is False
    assert log.eval.metadata["mrcr"]["delivery"] == "file"
    assert get_outcomes(log) == ["other"]


@pytest.mark.parametrize(
    "create_task",
    [
        lambda openai_data, _: openai_mrcr_v1(data=openai_data, delivery="file"),
        lambda _, google_data: google_mrcr_v2(needles=2, data=google_data, delivery="file"),
        lambda *_: michelangelo_mrcr(bins="8k", per_cell=2, delivery="file"),
        lambda *_: create_file_task(dialect="google", per_cell=2, questions=2),
        lambda *_: create_file_task(control="reshuffled"),
        lambda *_: create_file_task(control="needles_only"),
        lambda *_: create_file_task(tools="code", context_window=1100),
    ],
    ids=["openai", "google", "michelangelo", "questions", "reshuffled", "needles_only", "tools"],
)
def test_oracle_copies_target_passage_from_file(create_task, data, tmp_path):
    google_data = save_rows(tmp_path / "rows.csv", make_google_rows(0))
    log = run_in_sandbox(create_task(data, google_data), limit=2, epochs=2)
    assert log.status == "success"
    assert get_metrics(log)["exact"] == 1
    assert get_metrics(log)["tools_offered"] == 1
    for score in get_scores(log).values():
        assert score.metadata["answer_seen"]
        assert 0 < score.metadata["share_sent"] < 1


@pytest.mark.parametrize("baseline", ["mrcr/random-needle", "mrcr/random-passage"])
def test_random_baseline_scores_are_equal_for_both_deliveries(baseline):
    prompt_scores = get_scores(
        run_eval(fresh_mrcr(needles=2, bins="8k", per_cell=4), baseline)
    ).values()
    file_scores = get_scores(run_in_sandbox(create_file_task(per_cell=4), model=baseline)).values()
    assert [score.value for score in file_scores] == [score.value for score in prompt_scores]
    # The report has a separate table for each delivery.
    assert len(read_results("logs").tables) == 2


def test_search_sends_samples_longer_than_context_window():
    task = create_file_task(bins="2k-8k", per_cell=12, usable_at=0.5, context_window=1100)
    log = run_in_sandbox(task)
    assert {sample.metadata["bin"] for sample in log.samples} == {"4k", "8k"}
    assert set(get_outcomes(log)) == {"exact"}


@pytest.mark.parametrize("tool", [python, bash])
def test_react_agent_reads_file_with_its_own_tool(tool):
    log = run_in_sandbox(create_file_task(), solver=react(tools=[tool()]))
    assert get_outcomes(log) == ["exact"]


def test_sample_fails_when_agent_has_no_tool_to_read_file():
    solver = mrcr_solver(react(submit=AgentSubmit(answer_only=True)))
    log = run_in_sandbox(create_file_task(), solver=solver)
    assert get_outcomes(log) == [None]
    assert "react(tools=" in get_error_message(log)


@agent
def create_bridged_agent():
    """Return an agent that, like a coding agent, takes the last message and runs its own tools."""

    async def execute(state):
        messages = [{"role": "user", "content": state.messages[-1].text}]
        function = {"name": "python", "description": "Runs code.", "parameters": {}}
        tools = [{"type": "function", "function": function}]
        async with (
            agent_bridge(state) as bridge,
            AsyncOpenAI(base_url=get_model().api.base_url) as client,
        ):
            while True:
                response = await client.chat.completions.create(
                    model="inspect", messages=messages, tools=tools
                )
                reply = response.choices[0].message
                if not reply.tool_calls:
                    return bridge.state
                (tool_call,) = reply.tool_calls
                code = json.loads(tool_call.function.arguments)["code"]
                output = (await sandbox().exec(["python3", "-c", code])).stdout
                messages.append(reply.model_dump(exclude_none=True))
                messages.append({"role": "tool", "tool_call_id": tool_call.id, "content": output})

    return execute


@pytest.mark.parametrize("dialect", ["openai", "google"])
@pytest.mark.parametrize("is_bridged", [False, True], ids=["default", "bridged"])
def test_agent_answers_without_probes_when_file_exceeds_context_window(is_bridged, dialect):
    task = create_file_task(bins="32k", needles=8, per_cell=3, dialect=dialect)
    with InferenceServer(window=2048, model=answer_from_file).serve() as server:
        log = run_in_sandbox(task, server, solver=create_bridged_agent() if is_bridged else None)
    assert get_outcomes(log) == ["exact"] * 3
    assert server.probes == []
    for score in get_scores(log).values():
        assert score.metadata["answer_seen"]
        assert not score.metadata["unchecked"]


@pytest.mark.parametrize(
    ("window", "on_overflow", "outcome"),
    [(2048, "reject", "overflow"), (2048, "truncate", "truncated"), (16_384, "truncate", "exact")],
)
def test_prompt_length_is_validated_when_tool_output_is_long(window, on_overflow, outcome):
    def print_file_then_answer(call):
        if len(call.messages) == 1:
            return make_bash_call("head -c 15000 conversation.*")
        return answer_from_file(call)

    server = InferenceServer(window=window, on_overflow=on_overflow, model=print_file_then_answer)
    with server.serve():
        assert get_outcomes(run_in_sandbox(create_file_task(), server)) == [outcome]


def test_truncation_caused_by_long_tool_call_is_not_applied_to_other_sample():
    task = create_file_task(per_cell=2)
    first_question, second_question = (sample.input for sample in task.dataset)

    def respond(call):
        if len(call.messages) > 1:
            return answer_from_file(call)
        if first_question in call.text:
            return make_bash_call(f"# {'la ' * 6000}")
        return make_bash_call("head -c 7000 conv*")

    with InferenceServer(window=4096, model=respond).serve() as server:
        log = run_in_sandbox(task, server, max_samples=1)
    outcomes = {sample.input: sample.scores["mrcr"].answer for sample in log.samples}
    assert outcomes == {first_question: "truncated", second_question: "exact"}


@pytest.mark.parametrize(
    "later_reply", [Reply("It is in the file."), make_bash_call("true")], ids=["text", "turn limit"]
)
def test_answer_file_is_graded_instead_of_reply_live_and_when_rescored(later_reply):
    def write_answer_file(call):
        if len(call.messages) > 1:
            return later_reply
        code = f"import sys; sys.stdout = open('answer.txt', 'w')\n{generate_answer_code(call)}"
        return Reply(tool=("python", {"code": code}))

    with ScriptedServer(write_answer_file).serve() as server:
        log = run_in_sandbox(create_file_task(), server, turn_limit=3)
    assert get_outcomes(log) == ["exact"]
    assert get_score_metadata(log)["answer_seen"] is False
    assert get_scores(rescore_log(log)) == get_scores(log)


@pytest.mark.parametrize(
    ("command", "outcome"),
    [
        ("touch answer.txt", "exact"),
        ("mkdir answer.txt", "exact"),
        (r"printf 'no\377' > answer.txt", "other"),
        ("yes | head -c 3000000 > answer.txt", "cut_off"),
    ],
)
def test_answer_file_overrides_correct_reply_only_when_not_empty(command, outcome):
    task = create_file_task()
    with ScriptedServer(create_bash_script(command, task.dataset[0].target)).serve() as server:
        assert get_outcomes(run_in_sandbox(task, server)) == [outcome]


@pytest.mark.parametrize(("command", "outcome"), [("sleep 30", None), ("exit 1", "other")])
def test_sample_fails_on_tool_timeout_but_not_on_nonzero_exit(command, outcome):
    solver = react(tools=[bash(timeout=1)], submit=False)
    with ScriptedServer(create_bash_script(command)).serve() as server:
        log = run_in_sandbox(create_file_task(), server, solver=solver)
    assert get_outcomes(log) == [outcome]
    if outcome is None:
        assert "timed out" in get_error_message(log)


def raise_sandbox_error(*args, **kwargs):
    """Replace a method of the sandbox, and fail as an unavailable container does."""
    raise SandboxUnavailableError("the container is gone")


@pytest.mark.parametrize("method", ["__init__", "write_file", "exec", "read_file"])
def test_sample_fails_when_sandbox_is_unavailable(method, monkeypatch):
    monkeypatch.setattr(LocalSandboxEnvironment, method, raise_sandbox_error)
    with ScriptedServer(create_bash_script("true")).serve() as server:
        log = run_in_sandbox(create_file_task(), server)
    assert log.status == "error"
    assert get_outcomes(log) == [None]
    assert "the container is gone" in get_error_message(log)


# Without retries, the circuit breaker stops the run after 14 consecutive failures.
@pytest.mark.parametrize(("retries", "sample_counts"), [(0, range(14, 40)), (1, [40])])
def test_token_budget_is_released_when_sandbox_fails_to_start(retries, sample_counts, monkeypatch):
    monkeypatch.setenv("INSPECT_MRCR_TOKENS_IN_FLIGHT", "1k")
    monkeypatch.setattr(LocalSandboxEnvironment, "__init__", raise_sandbox_error)
    log = run_in_sandbox(create_file_task(per_cell=40), retry_on_error=retries, max_samples=4)
    assert log.status == "error"
    assert set(get_outcomes(log)) == {None}
    assert len(log.samples) in sample_counts
    assert "the container is gone" in get_error_message(log)


def test_token_budget_serialises_samples_when_run_has_time_limit(monkeypatch):
    monkeypatch.setenv("INSPECT_MRCR_TOKENS_IN_FLIGHT", "1k")
    with ScriptedServer(answer_from_file).serve() as server:
        log = run_in_sandbox(create_file_task(per_cell=4), server, time_limit=600)
    assert get_outcomes(log) == ["exact"] * 4
    # A sample's first call has 1 message, and its second adds a tool call and the tool's result.
    assert [len(call.messages) for call in server.calls] == [1, 3] * 4


def test_local_sandbox_is_suggested_once_on_last_line_when_docker_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with ScriptedServer(answer_from_file).serve() as server:
        flags = ["-Tbins=8k", "-Tper_cell=3", "-Tdelivery=file", *server.get_cli_flags()]
        process = run_inspect("eval", "inspect_mrcr/fresh_mrcr", *flags)
    assert server.calls == []
    assert process.stderr.count("--sandbox local") == 1
    assert "--sandbox local" in process.stderr.splitlines()[-1]


def test_file_delivery_is_rejected_in_complete_mode():
    with pytest.raises(ParameterError, match=r"delivery=file.*mode=complete"):
        create_file_task(mode="complete")


@pytest.mark.parametrize(("delivery", "outcome"), [("file", "exact"), ("prompt", "truncated")])
def test_low_usage_in_saved_replies_means_truncation_only_with_prompt_delivery(
    delivery, outcome, tmp_path
):
    usage = {"prompt_tokens": 900, "completion_tokens": 200}
    lines = [
        json.dumps({"id": sample.id, "reply": sample.answer, "usage": usage})
        for sample in conversations(fresh_mrcr(needles=2, bins="4k-16k", per_cell=2))
    ]
    (tmp_path / "replies.jsonl").write_text("\n".join(lines))
    flags = ["-Tneedles=2", "-Tbins=4k-16k", "-Tper_cell=2", f"-Tdelivery={delivery}"]
    assert run_cli("score", "fresh_mrcr", "replies.jsonl", *flags, "--name=agent").exit_code == 0
    log = read_eval_log(next((tmp_path / "logs").glob("*.eval")))
    assert get_outcomes(log) == [outcome] * 4
    if delivery == "file":
        for score in get_scores(log).values():
            assert score.metadata["share_sent"] is None
            assert score.metadata["answer_seen"] is None
        assert "fit_unchecked" not in get_metrics(log)
        assert log.stats.model_usage["saved/agent"].input_tokens == 4 * usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("arguments", "extra_steps"),
    [
        ({}, []),
        ({"tools": "code"}, ["inspect_mrcr/write_conversation_file"]),
        ({"delivery": "file"}, ["inspect_mrcr/write_conversation_file"]),
    ],
)
def test_write_conversation_file_is_a_setup_step_only_when_task_has_tools(arguments, extra_steps):
    log = run_eval(fresh_mrcr(needles=2, bins="2k", per_cell=1, **arguments), sandbox="local")
    setup_steps = [step.solver for step in log.plan.steps[:-1]]
    assert setup_steps == ["inspect_mrcr/load_conversation", *extra_steps]
