import hashlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from inspect_ai.log import list_eval_logs, read_eval_log

from inspect_mrcr import google_mrcr_v2, openai_mrcr_v1, openai_mrcr_v2
from inspect_mrcr.data import google, openai
from inspect_mrcr.errors import ParameterError
from tests.data.helpers import (
    GOOGLE_CSV,
    GOOGLE_ROWS,
    GOOGLE_URL_PATH,
    expect_error,
    get_provenance,
    load_google_task,
    publish_openai_v2,
    write_file,
)
from tests.support.providers import ScriptedServer
from tests.support.running import create_perfect_script, get_metrics, run_inspect
from tests.support.synthetic_data import (
    V1,
    V2,
    encode_csv,
    encode_parquet,
    get_google_file_name,
    get_row_messages,
    make_google_rows,
    save_rows,
)


@pytest.fixture
def server_with_all_releases(file_server, rows):
    publish_openai_v2(file_server, rows)
    file_server.add_to_hub(V1, "2needle.parquet", encode_parquet(rows))
    file_server.files[GOOGLE_URL_PATH] = GOOGLE_CSV
    return file_server


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def get_checksums_by_answer(task):
    return {sample.target: sample.metadata["provenance"]["files"] for sample in task.dataset}


@pytest.mark.parametrize(
    ("task_name", "revision", "grader"),
    [
        ("openai_mrcr_v2", V2, "openai"),
        ("openai_mrcr_v1", V1, "openai"),
        ("google_mrcr_v2", "v2p1", "google"),
    ],
)
def test_inspect_eval_sends_downloaded_prompts_unchanged(
    task_name, revision, grader, server_with_all_releases, rows
):
    if grader == "google":
        rows, prompts = GOOGLE_ROWS, [[("user", row["queries"])] for row in GOOGLE_ROWS]
    else:
        prompts = [get_row_messages(row) for row in rows]

    with ScriptedServer(create_perfect_script(rows)).serve() as server:
        process = run_inspect(
            "eval", f"inspect_mrcr/{task_name}", "-Tneedles=2", "-Tbins=8k", *server.get_cli_flags()
        )

    assert process.returncode == 0, process.stderr
    assert re.search(rf"{task_name}.* 4 samples.* 1 cell.* [\d,]+ tokens", process.stderr)
    assert sorted(call.messages for call in server.calls) == sorted(prompts)
    assert all(call.body.keys() == {"model", "messages"} for call in server.calls)
    log = read_eval_log(list_eval_logs()[0])
    assert get_metrics(log)["mean"] == 1
    assert [len(sample.messages) for sample in log.samples] == [len(prompts[0]) + 1] * 4
    provenance = log.eval.metadata["mrcr"]
    assert provenance["revision"] == revision
    assert provenance["grader"] == grader
    assert provenance["tools"] == "none"
    assert not provenance["official"]
    served_checksums = set(map(compute_sha256, server_with_all_releases.files.values()))
    assert provenance["files"]
    assert set(provenance["files"].values()) <= served_checksums


def test_inspect_eval_prints_invalid_parameter_without_traceback(file_server):
    process = run_inspect(
        "eval", "inspect_mrcr/openai_mrcr_v2", "-Tneedles=3", "--model=mrcr/oracle"
    )
    assert process.returncode != 0
    (line,) = process.stderr.splitlines()
    assert "3 needles" in line
    assert "needles=2,4,8" in line


def test_unpublished_bin_is_rejected_before_any_download(file_server):
    with expect_error("2m", error_type=ParameterError):
        openai_mrcr_v1(bins="4k-2m")
    assert file_server.downloads == []


def test_download_is_official_when_it_comes_from_publisher(server_with_all_releases, monkeypatch):
    monkeypatch.setattr(openai, "HUB_URL", server_with_all_releases.url)
    monkeypatch.setattr(google, "BUCKET_URL", f"{server_with_all_releases.url}/mrcr_v2")
    monkeypatch.delenv("HF_ENDPOINT")
    monkeypatch.delenv("INSPECT_MRCR_GOOGLE_URL")
    for task in (openai_mrcr_v2(needles=2), openai_mrcr_v1(needles=2), load_google_task()):
        assert get_provenance(task)["official"]
        assert "unofficial" not in (task.tags or [])
    # OpenAI's v2 has two files for a needle count. OpenAI's v1 and Google have one each.
    assert len(server_with_all_releases.downloads) == 4


def test_download_is_discarded_when_row_check_fails(file_server):
    rows = [row | {"answer": f" {row['answer']}"} for row in GOOGLE_ROWS]
    file_server.files[GOOGLE_URL_PATH] = encode_csv(rows)
    with expect_error("row 1", "prefix"):
        load_google_task()
    file_server.files[GOOGLE_URL_PATH] = GOOGLE_CSV
    assert len(load_google_task().dataset) == 4


def test_concurrent_processes_download_once(file_server):
    file_server.files[GOOGLE_URL_PATH] = GOOGLE_CSV
    arguments = ["eval", "inspect_mrcr/google_mrcr_v2", "-Tneedles=2", "-Tbins=8k"]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(run_inspect, *arguments, "--model=mrcr/oracle") for _ in range(2)]
    assert [future.result().returncode for future in futures] == [0, 0]
    assert [get_metrics(read_eval_log(log))["mean"] for log in list_eval_logs()] == [1, 1]
    assert len(file_server.downloads) == 1


def test_downloaded_sample_records_checksum_of_its_own_file_only(file_server, rows):
    publish_openai_v2(file_server, rows)
    expected = {
        row["answer"]: {f"2needle_{part}.parquet": compute_sha256(encode_parquet(rows[part::2]))}
        for part in (0, 1)
        for row in rows[part::2]
    }
    assert get_checksums_by_answer(openai_mrcr_v2(needles=2)) == expected


def test_local_sample_has_checksum_only_if_its_file_has_published_name(tmp_path):
    name = "2needle_in_4096_8192/test.csv"
    write_file(tmp_path / "all" / name, GOOGLE_CSV)
    other_rows = list(make_google_rows(1))
    save_rows(tmp_path / "all" / "other.csv", other_rows)
    expected = {row["answer"]: {name: compute_sha256(GOOGLE_CSV)} for row in GOOGLE_ROWS}
    expected |= {row["answer"]: {} for row in other_rows}
    assert get_checksums_by_answer(load_google_task("all")) == expected


def test_duplicate_row_is_loaded_once_and_gets_bin_from_file_name(tmp_path):
    # 8,200 tokens would be in the 16k bin, but the second file's name specifies the 8k bin.
    rows = [row | {"context_len": 8200} for row in GOOGLE_ROWS]
    save_rows(tmp_path / "all" / "mrcr_v2p1_2needle_a.csv", rows)
    save_rows(tmp_path / "all" / "sub" / get_google_file_name(2, 8192), rows)
    write_file(tmp_path / "all" / get_google_file_name(8, 8192), b"not selected, so not read")
    write_file(tmp_path / "all" / "._rows.csv", b"\x00\x05\x16")
    task = google_mrcr_v2(needles=2, data="all")
    assert [sample.metadata["bin"] for sample in task.dataset] == ["8k"] * 4
