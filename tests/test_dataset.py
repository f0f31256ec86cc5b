"""The dataset functions, alone and composed with the solver and the scorer."""

import pytest
from inspect_ai import Task
from inspect_ai.dataset import MemoryDataset
from inspect_ai.scorer import match
from inspect_ai.solver import generate

from inspect_mrcr import (
    ParameterError,
    compare,
    fresh_mrcr,
    generate_dataset,
    google_mrcr_v2,
    load_google_dataset,
    load_openai_dataset,
    michelangelo_mrcr,
    mrcr,
    mrcr_solver,
    openai_mrcr_v1,
    openai_mrcr_v2,
    read_results,
)
from tests.support.inference import InferenceServer, find_correct_reply
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import (
    create_perfect_script,
    get_metrics,
    get_outcomes,
    get_scores,
    run_eval,
)
from tests.support.synthetic_data import get_row_messages, make_google_rows, save_rows

SMALL_SELECTION = {"needles": 2, "bins": "2k,4k", "per_cell": 2}


def get_input_messages(sample):
    return [(message.role, message.text) for message in sample.input]


def get_ids_targets_and_metadata(dataset):
    return [(sample.id, sample.target, sample.metadata) for sample in dataset]


def compose_task(dataset):
    """Return a plain `Task` that a user composes from the package's dataset, solver and scorer."""
    return Task(dataset=dataset, solver=mrcr_solver(), scorer=mrcr())


@pytest.mark.parametrize(("release", "task"), [("v1", openai_mrcr_v1), ("v2", openai_mrcr_v2)])
def test_load_openai_dataset_has_full_conversations_and_same_ids_as_task(release, task, data, rows):
    dataset = load_openai_dataset(release, data=data)
    assert sorted(map(get_input_messages, dataset)) == sorted(map(get_row_messages, rows))
    assert get_ids_targets_and_metadata(dataset) == get_ids_targets_and_metadata(
        task(data=data).dataset
    )


def test_load_google_dataset_has_full_conversations_and_same_ids_as_task(tmp_path):
    rows = list(make_google_rows(0, needles=8, groups=1))
    path = save_rows(tmp_path / "rows.csv", rows)
    dataset = load_google_dataset(data=path)
    expected = [[("user", row["queries"])] for row in rows]
    assert sorted(map(get_input_messages, dataset)) == sorted(expected)
    assert get_ids_targets_and_metadata(dataset) == get_ids_targets_and_metadata(
        google_mrcr_v2(data=path).dataset
    )


@pytest.mark.parametrize(
    ("arguments", "task"),
    [
        ({}, fresh_mrcr),
        ({"dialect": "google", "needles": 2, "questions": 2, "seed": 5}, fresh_mrcr),
        ({"dialect": "michelangelo"}, lambda dialect, **rest: michelangelo_mrcr(**rest)),
    ],
)
def test_generate_dataset_has_answerable_conversations_and_same_ids_as_task(arguments, task):
    arguments = {"bins": "8k", "per_cell": 3, **arguments}
    dataset = generate_dataset(**arguments)
    assert get_ids_targets_and_metadata(dataset) == get_ids_targets_and_metadata(
        task(**arguments).dataset
    )
    for sample in dataset:
        assert find_correct_reply(get_input_messages(sample)).strip() == sample.target.strip()


@pytest.mark.parametrize(
    ("function", "arguments", "expected_pattern"),
    [
        (load_openai_dataset, {"release": "v3"}, "release=v3"),
        (load_google_dataset, {"bins": "100k"}, "bins=100k"),
        (generate_dataset, {"dialect": "meta"}, "dialect=meta"),
        (generate_dataset, {"dialect": "michelangelo", "needles": 4}, "needles=4"),
        (generate_dataset, {"questions": 0}, "questions=0"),
    ],
)
def test_dataset_function_raises_parameter_error_for_bad_value(
    function, arguments, expected_pattern
):
    with pytest.raises(ParameterError, match=expected_pattern):
        function(**arguments)


def test_dataset_sends_full_conversations_with_inspect_solver_and_scorer(data, rows):
    task = Task(load_openai_dataset(data=data), solver=generate(), scorer=match("exact"))
    with ScriptedServer(create_perfect_script(rows)).serve() as server:
        log = run_eval(task, **server.get_eval_options())
    assert sorted(call.messages for call in server.calls) == sorted(map(get_row_messages, rows))
    assert get_metrics(log)["accuracy"] == 1


def test_concatenated_samples_keep_their_own_graders():
    datasets = [generate_dataset(dialect, 2, "2k", 2) for dialect in ("openai", "google")]

    def reply_with_preamble(call):
        return Reply(f"Sure: {find_correct_reply(call.messages)}")

    with InferenceServer(model=reply_with_preamble).serve() as server:
        log = run_eval(
            compose_task(MemoryDataset([*datasets[0], *datasets[1]])), **server.get_eval_options()
        )
    scores = get_scores(log)
    # Only OpenAI's grader requires the prefix to start the reply.
    match_ratios = [
        [scores[sample.id].value["match_ratio"] for sample in dataset] for dataset in datasets
    ]
    assert match_ratios == [[0, 0], [1, 1]]
    assert get_metrics(log)["mean"] == 0.5
    # Scores from different graders are not merged into one cell metric or one table.
    assert "2n-2k" not in get_metrics(log)
    assert len(read_results(log.location).tables) == 2


def test_composed_task_is_equivalent_to_builtin_task_in_report_and_compare():
    model = "mrcr/random-needle"
    builtin_log = run_eval(fresh_mrcr(**SMALL_SELECTION), model, log_dir="logs/builtin")
    task = compose_task(generate_dataset(**SMALL_SELECTION))
    composed_log = run_eval(task, model, log_dir="logs/composed")
    assert get_metrics(composed_log) == get_metrics(builtin_log)
    assert read_results("logs/composed").figures == read_results("logs/builtin").figures
    assert len(read_results("logs").tables) == 1
    overall = compare("logs/builtin", "logs/composed").overall
    assert overall.n == 4
    assert overall.value == 0


@pytest.mark.parametrize(
    ("server_options", "expected_4k_outcome"),
    [
        ({}, "exact"),
        # This context window holds the prompts of the 2k bin, but not those of the 4k bin.
        ({"window": 2200, "on_overflow": "reject"}, "overflow"),
        ({"window": 2200, "on_overflow": "truncate"}, "truncated"),
    ],
)
def test_composed_task_is_validated_like_builtin_task(server_options, expected_4k_outcome):
    for task in (fresh_mrcr(**SMALL_SELECTION), compose_task(generate_dataset(**SMALL_SELECTION))):
        with InferenceServer(**server_options).serve() as server:
            log = run_eval(task, **server.get_eval_options())
        outcomes = {
            (sample.metadata["bin"], sample.scores["mrcr"].answer) for sample in log.samples
        }
        assert log.status == "success"
        assert outcomes == {("2k", "exact"), ("4k", expected_4k_outcome)}


def test_composed_task_has_no_score_when_server_aborts_reply():
    with ScriptedServer(lambda call: Reply("Half a rep", stop="abort")).serve() as server:
        log = run_eval(
            compose_task(generate_dataset(needles=2, bins="2k", per_cell=1)),
            **server.get_eval_options(),
        )
    assert log.status == "error"
    assert get_outcomes(log) == [None]
