import pytest

from inspect_mrcr import google_mrcr_v2
from tests.data.helpers import (
    GOOGLE_CSV,
    GOOGLE_ROWS,
    GOOGLE_URL_PATH,
    expect_error,
    get_sorted_prompts,
    get_specs,
    load_google_task,
    split_google_row,
)
from tests.support.file_layouts import select_columns
from tests.support.providers import ScriptedServer
from tests.support.running import create_perfect_script, get_metrics, run_cli, run_eval
from tests.support.synthetic_data import (
    encode_csv,
    get_google_file_name,
    get_row_messages,
    make_google_rows,
    save_rows,
)

# Where a dataset keeps the blank line between `context` and `question`.
SEPARATOR_TRANSFORMS = {
    "in context": lambda context, question: (context, question),
    "in question": lambda context, question: (context[:-2], f"\n\n{question}"),
    "in both": lambda context, question: (context[:-1], f"\n{question}"),
    "removed": lambda context, question: (context[:-2], question),
}


def test_default_selection_downloads_8_needle_files_up_to_128k_and_bins_by_file_name(file_server):
    default_bins = [8192, 16384, 32768, 65536, 131072]
    for needles in (2, 8):
        for upper_bound in [*default_bins, 262144]:
            rows = make_google_rows(upper_bound, needles, groups=1)
            # The token count exceeds the bin, so only the file name gives the expected bin.
            content = encode_csv(row | {"context_len": upper_bound + 20} for row in rows)
            file_server.files[f"/mrcr_v2/{get_google_file_name(needles, upper_bound)}"] = content
    task = google_mrcr_v2()
    downloaded_names = [name for name, _ in file_server.downloads]
    assert downloaded_names == [get_google_file_name(8, bound) for bound in default_bins]
    bins = [sample.metadata["bin"] for sample in task.dataset]
    assert bins == ["8k", "16k", "32k", "64k", "128k"] * 8


def test_download_is_discarded_when_it_is_not_data(file_server):
    file_server.files[GOOGLE_URL_PATH] = b"<html>Please sign in</html>"
    with expect_error("column queries"):
        load_google_task()
    file_server.files[GOOGLE_URL_PATH] = GOOGLE_CSV
    assert len(load_google_task().dataset) == 4


def test_json_queries_are_sent_as_messages(tmp_path):
    rows = list(make_google_rows(0, as_json=True))
    task = load_google_task(save_rows(tmp_path / "rows.parquet", rows))
    with ScriptedServer(create_perfect_script(rows)).serve() as server:
        run_eval(task, **server.get_eval_options())
    expected = [get_row_messages({"prompt": row["queries"]}) for row in rows]
    assert sorted(call.messages for call in server.calls) == sorted(expected)
    assert get_metrics(run_eval(task))["mean"] == 1


def test_ids_are_unchanged_when_csv_has_only_queries_and_answer(tmp_path, capsys):
    rows = [*GOOGLE_ROWS, *make_google_rows(1, needles=4, pairs=90)]
    minimal_rows = [select_columns(row, "queries", "answer") for row in rows]
    minimal_path = save_rows(tmp_path / "minimal.csv", minimal_rows)
    original_task = google_mrcr_v2(
        needles=None, bins=None, data=save_rows(tmp_path / "all.csv", rows)
    )
    minimal_task = google_mrcr_v2(needles=None, bins=None, data=minimal_path)
    assert get_sorted_prompts(minimal_task) == get_sorted_prompts(original_task)
    assert {str(spec.cell) for spec in get_specs(original_task)} == {"2n-8k", "4n-16k"}
    assert "minimal.csv has no context_len" in capsys.readouterr().err
    assert run_cli("audit", minimal_path).exit_code == 0


@pytest.mark.parametrize("passage_ending", [".  \n", "."])
@pytest.mark.parametrize("separator", SEPARATOR_TRANSFORMS)
def test_context_and_question_are_joined_to_exact_prompt(separator, passage_ending, tmp_path):
    rows = [
        row | {"queries": row["queries"].replace(".  \n\n\n", f"{passage_ending}\n\n")}
        for row in GOOGLE_ROWS
    ]
    original_path = save_rows(tmp_path / get_google_file_name(2, 16384), rows)
    split_rows = [split_google_row(row, SEPARATOR_TRANSFORMS[separator]) for row in rows]
    save_rows(tmp_path / "split/2needle_in_8192_16384/test-00000-of-00001.parquet", split_rows)
    expected = get_sorted_prompts(google_mrcr_v2(needles=2, data=original_path))
    assert get_sorted_prompts(google_mrcr_v2(needles=2, data="split")) == expected


def test_stripped_context_is_rejected_when_passages_end_in_newlines(tmp_path):
    rows = [
        split_google_row(row, lambda context, question: (context.strip(), question))
        for row in GOOGLE_ROWS
    ]
    with expect_error("row 1: context"):
        load_google_task(save_rows(tmp_path / "x.parquet", rows))
