"""OpenAI-MRCR: the Hugging Face dataset `openai/mrcr` (MIT), by OpenAI."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from inspect_mrcr.bins import BINS_BY_LABEL, PUBLISHED_BINS, Cell, get_bins_up_to
from inspect_mrcr.data import rows
from inspect_mrcr.data.publisher import (
    HUB_URL,
    PUBLISHED_NEEDLE_COUNTS,
    Publisher,
    get_server_url,
)
from inspect_mrcr.prompts.conversation import Message
from inspect_mrcr.prompts.dialects import OPENAI, find_question
lazy from inspect_mrcr.data.hub import download_hub_file
lazy from inspect_mrcr.data.tables import Record, is_null

_PREFIX_COLUMN = "random_string_to_prepend"


class Release(NamedTuple):
    """A release of the dataset.

    Attributes:
        name: The task's name.
        revision: The commit in the hub's repository.
        file_templates: The paths of one needle count's files, with `{0}` for the count.
        checksums: The sha256 of every file, by file name.
    """

    name: str
    revision: str
    file_templates: Sequence[str]
    checksums: Mapping[str, str]


V1 = Release(
    "openai_mrcr_v1",
    "204b0d4e8d9ca5c0a90bf942fdb2a5969094adc0",
    ["{0}needle.parquet"],
    # These checksums were read from the later commit that deleted the files, so a mismatch prints a
    # notice instead of raising an error.
    {
        "2needle.parquet": "1407da5375bc40f7620ce7353a092daa67768b046cae2cc4bbe1c9c791f8dec9",
        "4needle.parquet": "4a0c27383c6fd683a5e4dd34713fc7bfc101960930357d9c8c54809be4a77ffb",
        "8needle.parquet": "716ef7de8490796601f4b51da8c0171d474323a47f4123057cee280edf39bbd2",
    },
)
V2 = Release(
    "openai_mrcr_v2",
    "f4c69fae7cf81f7ca26b9fee34b392a50f6b8a1d",
    ["{0}needle/{0}needle_0.parquet", "{0}needle/{0}needle_1.parquet"],
    {
        "2needle_0.parquet": "1c297b254bf64a31856b74918cd7db889a214503e0b67daa834e84f20df6aa93",
        "2needle_1.parquet": "a5a1dc9ccc945623253d04d33c03d89aee2d676c88955ce368da2ab16a0ce94d",
        "4needle_0.parquet": "4d4fa3d11ce064749de3cd039eef1a621e30a81c2c9b3e64f1df37f8afeaf312",
        "4needle_1.parquet": "8dfdb94a208cf3eee73c4e7ac6ee8a5ccb7236c6934c13c6c5f67c0a9928cdf3",
        "8needle_0.parquet": "65df601a2e0ae4a3cfb56920a6ef99f26c0de37c6b1018695e8aed684e6a94c1",
        "8needle_1.parquet": "c80b19573bff1d38e1c157d6a0bdf9cfd1a8ab6372296174c9a7015e164189e3",
    },
)


class OpenAIPublisher(Publisher):
    """One release of OpenAI's data."""

    def __init__(self, release: Release) -> None:
        super().__init__(
            name=release.name,
            other_task="google_mrcr_v2",
            revision=release.revision,
            grader="openai",
            bins=get_bins_up_to(BINS_BY_LABEL["1m"]),
            checksums=release.checksums,
            official_url=HUB_URL,
            url=get_server_url("HF_ENDPOINT", HUB_URL),
            prompt_columns=("prompt", *rows.MESSAGE_COLUMNS),
            extra_columns=(_PREFIX_COLUMN,),
        )
        self._file_templates = release.file_templates

    def list_files(self, cells: Sequence[Cell]) -> list[str]:
        # In v2, each needle count is split into two files by length. Both are needed for any bin,
        # because some rows have a token count that falls in the other file's bins.
        needle_counts = sorted({cell.needles for cell in cells})
        return [
            template.format(count) for count in needle_counts for template in self._file_templates
        ]

    @contextmanager
    def fetch_file(self, file: str) -> Iterator[Path]:
        yield download_hub_file(self.url, "openai/mrcr", self.revision, file)

    def get_file_cells(self, path: Path) -> list[Cell]:
        # Each of the release's file names starts with its one-digit needle count.
        bins = PUBLISHED_BINS if path.name in self.checksums else ()
        return [Cell(int(path.name[0]), upper_bound) for upper_bound in bins]

    def parse_row(self, record: Record) -> rows.Row:
        messages = rows.read_messages(record, rows.find_column(record, self.prompt_columns))
        answer = rows.read_answer(record)
        token_counts = self._token_counter.count_each([*(text for _, text in messages), answer])
        return rows.Row(
            messages,
            answer,
            prefix=_read_prefix(record, messages, answer),
            tokens=sum(token_counts),
            # The last count is the answer's.
            prompt_tokens=sum(token_counts[:-1]),
        )

    def find_release_mismatch(
        self, path: Path, columns: Sequence[str], sha256: str | None = None
    ) -> str | None:
        task_name, evidence = detect_release(path, columns, sha256)
        if task_name in (None, self.name):
            return None
        return (
            f"{path} belongs to {task_name}, not to {self.name}, according to {evidence}. "
            f"Run {task_name} on it."
        )

    def infer_needle_count(self, needles_in_text: int) -> int:
        # A tenth of v1's rows have more needles than the count that they were published under, so
        # for v1 the count is rounded down to a published count.
        lower_counts = [count for count in PUBLISHED_NEEDLE_COUNTS if count <= needles_in_text]
        return lower_counts[-1] if lower_counts and self.name == V1.name else needles_in_text


def detect_release(
    path: Path, columns: Sequence[str] = (), sha256: str | None = None
) -> tuple[str | None, str]:
    """Detect which of OpenAI's releases a file belongs to.

    Returns:
        The release's task name and a phrase that names the evidence, for an error message. If the
        release is unknown, the result is `(None, "")`.
    """
    for release in (V1, V2):
        if sha256 in release.checksums.values():
            return release.name, "its checksum"
    if "date_added" in columns:
        return V2.name, "its column date_added"
    for release in (V1, V2):
        if release.revision in path.absolute().parts:
            return release.name, "the commit in its path"
        if path.name in release.checksums:
            return release.name, "its name (if you created the file, rename it)"
    return None, ""


def _read_prefix(record: Record, messages: Sequence[Message], answer: str) -> str:
    """Return the prefix from its column, or else from the question, or else from the answer."""
    if not is_null(record.get(_PREFIX_COLUMN)):
        return rows.read_text(record, _PREFIX_COLUMN)
    located_question = find_question(messages[-1:])
    return located_question.question.prefix if located_question else answer[: OPENAI.prefix_length]
