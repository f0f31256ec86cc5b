import hashlib

import datasets
import pytest

from inspect_mrcr import openai_mrcr_v1, openai_mrcr_v2
from tests.data.helpers import expect_error, get_provenance, write_file
from tests.support.synthetic_data import V1, V2, encode_parquet, save_rows


def add_to_hub_cache(repository, commit, name, rows):
    """Store a file as the hub's cache does: as a symbolic link to a blob."""
    content = encode_parquet(rows)
    blob_path = write_file(repository / "blobs" / hashlib.sha256(content).hexdigest(), content)
    link_path = repository / "snapshots" / commit / name
    link_path.parent.mkdir(parents=True, exist_ok=True)
    link_path.symlink_to(blob_path)


def test_discovery_follows_directory_links_and_stops_at_cycle(rows, tmp_path):
    save_rows(tmp_path / "all" / "a.parquet", rows[:2])
    save_rows(tmp_path / "linked" / "b.parquet", rows[2:])
    (tmp_path / "all" / "more").symlink_to(tmp_path / "linked")
    (tmp_path / "linked" / "back").symlink_to(tmp_path / "all")
    assert len(openai_mrcr_v2(data="all").dataset) == 4


@pytest.mark.parametrize("name", ["more", "more.parquet"])
def test_discovery_rejects_broken_link(name, data, tmp_path):
    (tmp_path / name).symlink_to(tmp_path / "unmounted")
    with expect_error(tmp_path / name, "link"):
        openai_mrcr_v2(data=tmp_path)


def test_discovery_rejects_directory_without_data_file(tmp_path):
    write_file(tmp_path / "notes" / "README.md", b"No rows.")
    with expect_error("data=notes", ".parquet"):
        openai_mrcr_v2(data="notes")


@pytest.mark.parametrize("commits", [(V1, V2), ("1" * 40, "2" * 40)])
def test_each_task_reads_only_its_release_from_hub_cache(commits, rows, tmp_path, capsys):
    add_to_hub_cache(tmp_path / "repo", commits[0], "2needle.parquet", rows[:2])
    add_to_hub_cache(tmp_path / "repo", commits[1], "2needle/2needle_0.parquet", rows[2:])
    add_to_hub_cache(tmp_path / "repo", "3" * 40, "2needle/2needle_0.parquet", rows[2:])
    for create_task, expected_rows, expected_revision in [
        (openai_mrcr_v1, rows[:2], V1),
        (openai_mrcr_v2, rows[2:], V2),
    ]:
        task = create_task(data="repo")
        answers = {sample.target for sample in task.dataset}
        assert answers == {row["answer"] for row in expected_rows}
        assert get_provenance(task)["revision"] == expected_revision
    assert "2needle.parquet belongs to openai_mrcr_v1" in capsys.readouterr().err


def test_each_task_reads_only_its_commit_from_datasets_cache(rows, tmp_path):
    datasets.Dataset.from_list(rows[:1]).save_to_disk(tmp_path / "mrcr" / "0.0.0" / V1)
    datasets.Dataset.from_list(rows[1:]).save_to_disk(tmp_path / "mrcr" / "0.0.0" / V2)
    assert len(openai_mrcr_v1(data="mrcr").dataset) == 1
    assert len(openai_mrcr_v2(data="mrcr").dataset) == 3


def test_discovery_rejects_two_revisions_of_file_when_neither_is_pinned_commit(rows, tmp_path):
    add_to_hub_cache(tmp_path / "repo", "1" * 40, "train.parquet", rows[:2])
    add_to_hub_cache(tmp_path / "repo", "2" * 40, "train.parquet", rows[2:])
    with expect_error("1" * 40, "2" * 40):
        openai_mrcr_v2(data="repo")
