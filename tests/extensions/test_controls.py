import hashlib
from collections import Counter

import pytest

from inspect_mrcr import audit, fresh_mrcr, google_mrcr_v2, michelangelo_mrcr, openai_mrcr_v2
from inspect_mrcr.data import openai
from inspect_mrcr.errors import ParameterError
from inspect_mrcr.generation import generated_samples
from inspect_mrcr.samples import read_task_samples
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import get_metrics, get_outcomes, run_eval
from tests.support.synthetic_data import (
    get_row_messages,
    make_google_rows,
    make_openai_row,
    save_rows,
)

OPENAI_PREFIX_LENGTH = 10
GOOGLE_PREFIX_LENGTH = 12

parametrize_controls = pytest.mark.parametrize("control", ["needles_only", "reshuffled"])


def get_openai_passage(row):
    return row["answer"][OPENAI_PREFIX_LENGTH:]


def load_context(spec):
    """Return the text before the question in a single-message prompt."""
    return spec.load()[0].text.removesuffix(spec.question)


def test_needles_only_sends_only_examples_needles_and_question(data, rows):
    expected = []
    for examples, *messages, question in map(get_row_messages, rows):
        turns = zip(messages[::2], messages[1::2], strict=True)
        needle_messages = [*turn for turn in turns if turn[0][1] == "write a poem about tides"]
        expected.append([examples, *needle_messages, question])
    task = openai_mrcr_v2(data=data, control="needles_only", context_window=2000)
    with ScriptedServer(lambda call: Reply("Hi")).serve() as server:
        run_eval(task, **server.get_eval_options())
    assert sorted(call.messages for call in server.calls) == sorted(expected)


def test_needles_only_removes_whole_turns_from_single_message_prompt(tmp_path):
    rows = list(make_google_rows(0, groups=1))
    task = google_mrcr_v2(2, data=save_rows(tmp_path / "rows.csv", rows), control="needles_only")
    examples, header, _ = rows[0]["queries"].partition("EXAMPLE 3 ========\n\n")
    request = "User: Write a blog post about the 0 tides in informal style.\n\nAssistant: "
    needles = "".join(f"{request}{row['answer'][GOOGLE_PREFIX_LENGTH:]}\n\n" for row in rows)
    assert {spec.load()[0].text for spec in read_task_samples(task).specs} == {
        examples + header + needles + row["view_ops"] for row in rows
    }


def test_needles_only_gives_same_conversation_id_only_to_same_context(tmp_path):
    path = save_rows(tmp_path / "rows.csv", make_google_rows(0, groups=2))
    specs = read_task_samples(google_mrcr_v2(2, data=path, control="needles_only")).specs
    assert len({spec.conversation for spec in specs}) == 2
    assert len({(spec.conversation, load_context(spec)) for spec in specs}) == 2


def test_needles_only_raises_when_combined_with_usable_at():
    with pytest.raises(ParameterError, match=r"usable_at=0\.8"):
        fresh_mrcr(control="needles_only", usable_at=0.8)


def test_reshuffled_keeps_search_when_combined_with_usable_at():
    assert (
        fresh_mrcr(
            needles=2, bins="2k", per_cell=1, control="reshuffled", usable_at=0.8
        ).early_stopping
        is not None
    )


def test_reshuffled_gives_memorised_outcome_when_model_replies_with_original_answer(tmp_path):
    rows = [make_openai_row(seed, needles=4, ordinal=1 + seed) for seed in range(4)]
    task = openai_mrcr_v2(data=save_rows(tmp_path / "rows.parquet", rows), control="reshuffled")

    def reply_with_original_answer(call):
        row = next(row for row in rows if get_openai_passage(row) in call.text)
        original_messages = get_row_messages(row)
        # The messages are the same, only the passages have moved, and the prefix is new.
        assert Counter(call.messages[:-1]) == Counter(original_messages[:-1])
        assert call.messages[1:-1:2] == original_messages[1:-1:2]
        assert row["random_string_to_prepend"] not in call.text
        new_prefix = call.messages[-1][1].split()[1]
        return Reply(new_prefix + get_openai_passage(row))

    with ScriptedServer(reply_with_original_answer).serve() as server:
        assert (
            get_outcomes(run_eval(task, **server.get_eval_options(), max_retries=0))
            == ["memorised"] * 4
        )
    new_passages = {sample.target[OPENAI_PREFIX_LENGTH:] for sample in task.dataset}
    assert new_passages.isdisjoint(map(get_openai_passage, rows))
    # Not every wrong needle counts as memorised.
    assert "wrong_needle" in get_outcomes(run_eval(task, "mrcr/random-needle", seed=1))


def test_reshuffled_keeps_conversation_shared_between_its_questions(tmp_path):
    rows = list(make_google_rows(0, needles=4))
    task = google_mrcr_v2(4, data=save_rows(tmp_path / "rows.csv", rows), control="reshuffled")
    (context,) = {load_context(spec) for spec in read_task_samples(task).specs}
    assert not rows[0]["queries"].startswith(context)


def test_reshuffled_raises_when_every_sample_has_one_needle():
    with pytest.raises(ParameterError, match="control=reshuffled"):
        fresh_mrcr(needles=1, bins="2k", per_cell=1, control="reshuffled")


def test_reshuffled_skips_sample_with_notice_when_it_has_one_needle(capsys):
    assert len(fresh_mrcr(needles="1,2", bins="2k", per_cell=1, control="reshuffled").dataset) == 1
    assert "Skipped 1 sample" in capsys.readouterr().err


@parametrize_controls
@pytest.mark.parametrize("dataset", ["openai", "google", "michelangelo", "google json"])
def test_control_keeps_sample_ids_and_oracle_is_exact(control, dataset, tmp_path):
    def create_task(control):
        if dataset == "google json":
            path = save_rows(tmp_path / "rows.csv", make_google_rows(0, as_json=True))
            return google_mrcr_v2(2, data=path, control=control)
        if dataset == "michelangelo":
            return michelangelo_mrcr(bins="8k", per_cell=3, control=control)
        return fresh_mrcr(needles=4, bins="8k", per_cell=3, dialect=dataset, control=control)

    task, expected_ids = create_task(control), [sample.id for sample in create_task("none").dataset]
    assert [sample.id for sample in task.dataset] == expected_ids
    assert audit(task).faults == []
    assert get_metrics(run_eval(task))["exact"] == 1


@parametrize_controls
def test_control_composes_no_whole_conversation_when_task_is_built(control, monkeypatch):
    monkeypatch.setattr(
        generated_samples, "compose_prompt", lambda *_: pytest.fail("compose_prompt was called")
    )
    assert len(fresh_mrcr(bins="1m", per_cell=3, control=control).dataset) == 3


@pytest.mark.parametrize("arguments", [{"control": "reshuffled"}, {"mode": "complete"}])
def test_task_is_unofficial_with_control_or_other_mode(arguments, data, monkeypatch):
    checksum = hashlib.sha256(data.read_bytes()).hexdigest()
    monkeypatch.setitem(openai.V2.checksums, "2needle_0.parquet", checksum)
    assert openai_mrcr_v2(data=data).metadata["mrcr"]["official"]
    assert not openai_mrcr_v2(data=data, **arguments).metadata["mrcr"]["official"]
