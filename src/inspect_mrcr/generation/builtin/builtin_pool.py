"""The built-in pool, which renders passages from the template files in `wording/`.

`wording/README.txt` defines the terms. In short, a bank is a named list of alternative texts, which
are called entries, and a plan is the template of a whole passage.
"""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from inspect_mrcr.generation.builtin.templates import (
    SEGMENT_SEPARATOR,
    Banks,
    Entry,
    Template,
    TemplateRenderer,
    parse_template,
)
from inspect_mrcr.generation.pool import Passage
from inspect_mrcr.prompts.conversation import Request
from inspect_mrcr.stable_random import StableRandom

# Increment this when a change makes the same template files and seed give different passages.
_RENDERER_VERSION = b"1"

STYLES = ("formal", "informal", "humorous", "archaic")
TEMPLATE_DIRECTORY = Path(__file__).parent / "wording"

# The o200k_base tokenizer splits text into pieces (roughly, words and punctuation) before it
# encodes each piece. This simpler pattern gives the same pieces for the built-in text.
PIECE_PATTERN = re.compile(r"[^\w\n]?(?:[A-Z]*[a-zà-ÿ]+|[A-Z]+)|\d{1,3}| ?[^\w\s]+\n*|\s+")

# Below 200 characters, difflib disables its autojunk heuristic, and a wrong passage then gets a
# higher score. So every passage is longer than that.
_MIN_PASSAGE_CHARS = 201
_MIN_PASSAGE_TOKENS = 50

# The lines under each `@heading` of a template file.
type _Sections = dict[str, list[str]]

# The parts of a passage in reading order. The parts at odd indexes are optional.
type _Plan = list[Template]


class BuiltinPool:
    """An unlimited `Pool` that needs no download and no tokenizer."""

    def __init__(self) -> None:
        self._files = _load_template_files(TEMPLATE_DIRECTORY)
        self.fingerprint = self._files.fingerprint

    def list_requests(
        self, has_styles: bool, min_passages: int, max_tokens: int
    ) -> Sequence[Request]:
        return _list_requests(self._files, has_styles, max_tokens)

    def iter_passages(
        self, request: Request, rng: StableRandom, max_tokens: int
    ) -> Iterator[Passage]:
        styles = [
            style
            for style in self._files.list_styles(request.format, max_tokens)
            if request.style in (None, style)
        ]
        if not styles or request.topic not in self._files.topics:
            raise ValueError(f"The built-in pool cannot write {request} in {max_tokens} tokens.")
        # One token is reserved, because a passage's count is one too low if it has a rare two-token
        # piece that `long_pieces.txt` does not list.
        token_limit = max_tokens - 1
        used_plan_indexes: list[int] = []
        while True:
            style = rng.choice(styles)
            plans, single_use_count, format_banks = _compile_format(
                self._files, request.format, style
            )
            plan_index = rng.draw_index(len(plans))
            if plan_index in used_plan_indexes:
                continue
            if plan_index < single_use_count:
                used_plan_indexes.append(plan_index)
            banks = format_banks | _compile_topic(self._files, request.topic, style)
            passage = self._render_passage(plans[plan_index], banks, rng, token_limit)
            if (
                _MIN_PASSAGE_TOKENS <= passage.tokens <= token_limit
                and len(passage.text) >= _MIN_PASSAGE_CHARS
            ):
                yield passage

    def get_distractor_token_capacity(
        self, has_styles: bool, max_tokens: int, group_count: int
    ) -> float:
        """Return infinity, because this pool can render any number of passages."""
        return math.inf

    def _render_passage(
        self, plan: _Plan, banks: Banks, rng: StableRandom, max_tokens: int
    ) -> Passage:
        """Render the plan's required parts, and random optional parts within `max_tokens`."""
        renderer = TemplateRenderer(banks, rng)
        texts = [""] * len(plan)
        # Required parts are rendered first, so that an optional part can reuse the entries drawn.
        texts[::2] = map(renderer.render_template, plan[::2])
        char_count = sum(map(len, texts))
        optional_indexes = []
        for index in rng.iter_shuffled(range(1, len(plan), 2)):
            # With over 5 characters for each allowed token, the text is certainly too long, so stop
            # adding parts. The loop below removes parts until the text is short enough.
            if char_count > 5 * max_tokens:
                break
            texts[index] = renderer.render_template(plan[index])
            char_count += len(texts[index])
            optional_indexes.append(index)
        while True:
            text = "".join(texts)
            tokens = self._files.token_counts.count_tokens(text)
            if tokens <= max_tokens or not optional_indexes:
                return Passage(text.replace(SEGMENT_SEPARATOR, " "), tokens)
            texts[optional_indexes.pop()] = ""


class _SegmentTokenCounts(dict[str, int]):
    """A cache of the token count of each segment of rendered text.

    The renderer writes `SEGMENT_SEPARATOR` in place of the spaces between a template's parts. The
    segments between those separators recur in many passages. `PIECE_PATTERN` splits a segment
    into pieces. A piece is one token, unless `long_piece_lines` lists it. Each of those lines is a
    token count followed by pieces, in which `_` is a space and `/` is a newline.
    """

    def __init__(self, long_piece_lines: Iterable[str]) -> None:
        self._piece_tokens = {
            piece.replace("_", " ").replace("/", "\n"): int(tokens)
            for tokens, *pieces in map(str.split, long_piece_lines)
            for piece in pieces
        }

    def __missing__(self, segment: str) -> int:
        pieces = PIECE_PATTERN.findall(segment[1:] if segment.startswith("\t") else f" {segment}")
        tokens = self[segment] = sum([self._piece_tokens.get(piece, 1) for piece in pieces])
        return tokens

    def count_tokens(self, text: str) -> int:
        """Return the token count of the output of `TemplateRenderer`."""
        # A tab marks a segment at the start of a line, whose first word has no leading space.
        marked_text = f"\t{text}".replace("\n\n", "\n").replace("\n", f"\n{SEGMENT_SEPARATOR}\t")
        return sum(map(self.__getitem__, marked_text.split(SEGMENT_SEPARATOR)))


class _TemplateFiles:
    """The template files, split into sections. Their templates are parsed only when needed."""

    def __init__(self, directory: Path) -> None:
        # The fingerprint depends on the order in which the files are read.
        self._hash = hashlib.sha256(_RENDERER_VERSION)
        self.token_counts = _SegmentTokenCounts(self._read_lines(directory / "long_pieces.txt"))
        # `voices.txt` has the banks that all formats share, with entries for each style.
        self.shared_banks = self._read_sections(directory / "voices.txt")
        self.topics = self._read_directory(directory / "topics")
        self.formats = self._read_directory(directory / "formats")
        self.fingerprint = self._hash.hexdigest()[:12]
        self._min_tokens_by_format_and_style = {
            format_name: {
                # `@lowest_cap` is the lowest token limit at which the format is offered.
                style: int(sections["lowest_cap"][0])
                for style in STYLES
                if "plan" in _select_style(sections, style)
            }
            for format_name, sections in self.formats.items()
        }

    def list_styles(self, format_name: str, max_tokens: int) -> list[str]:
        """Return the styles in which the format can be written within `max_tokens`."""
        token_minimums = self._min_tokens_by_format_and_style.get(format_name, {})
        return [style for style, min_tokens in token_minimums.items() if min_tokens <= max_tokens]

    def _read_directory(self, directory: Path) -> dict[str, _Sections]:
        return {
            file.stem.replace("_", " "): self._read_sections(file)
            for file in sorted(directory.glob("[!.]*.txt"))
        }

    def _read_sections(self, file: Path) -> _Sections:
        sections: _Sections = {}
        for line in self._read_lines(file):
            if line.startswith("@"):
                section = sections.setdefault(line[1:], [])
            else:
                section.append(line)
        return sections

    def _read_lines(self, file: Path) -> list[str]:
        """Return the file's lines without blanks and comments, and add them to the fingerprint."""
        # ` :: ` separates the fields of an entry, which may continue on the next line.
        joined_lines = file.read_text().replace("\n:: ", " :: ").splitlines()
        lines = [line for line in map(str.strip, joined_lines) if line and line[:2] != "# "]
        self._hash.update("\n".join([file.name, *lines]).encode())
        return lines


_load_template_files = cache(_TemplateFiles)


@cache
def _list_requests(files: _TemplateFiles, has_styles: bool, max_tokens: int) -> Sequence[Request]:
    return tuple(
        Request(format_name, topic, style)
        for format_name in files.formats
        if (styles := files.list_styles(format_name, max_tokens))
        for topic in files.topics
        for style in (styles if has_styles else [None])
    )


def _select_style(sections: _Sections, style: str) -> _Sections:
    """Return the lines of each bank, from the sections that list `style` or list no style."""
    lines_by_bank: _Sections = {}
    for heading, lines in sections.items():
        bank, *styles = heading.split()
        if style in styles or not styles:
            lines_by_bank.setdefault(bank, []).extend(lines)
    return lines_by_bank


@cache
def _compile_format(
    files: _TemplateFiles, format_name: str, style: str
) -> tuple[list[_Plan], int, dict[str, list[Entry]]]:
    """Return a format's plans, the number of single-use plans, and the format's banks.

    The single-use plans come first in the list. Each is used at most once for a request.
    """
    lines_by_bank = _select_style(files.shared_banks, style)
    lines_by_bank |= _select_style(files.formats[format_name], style)
    single_use_lines = lines_by_bank.pop("single_plan", [])
    plans = [
        [parse_template(part) for part in re.split(r"[][]", line)]
        for line in single_use_lines + lines_by_bank.pop("plan")
    ]
    return plans, len(single_use_lines), _parse_banks(lines_by_bank)


@cache
def _compile_topic(files: _TemplateFiles, topic: str, style: str) -> dict[str, list[Entry]]:
    """Return a topic's banks, with the word replacements of the style's `@respell` section."""
    title = topic.title().replace("The ", "the ")
    lines_by_bank = {"topic": [topic], "title_topic": [title]} | files.topics[topic]
    replacements = [line.split(" :: ") for line in files.shared_banks.get(f"respell {style}", [])]
    for bank, lines in lines_by_bank.items():
        # A replacement may add a syllable, which would break the metre, so verse is skipped.
        if bank not in ("poem", "tale"):
            text = "\n".join(lines)
            for old_word, new_word in replacements:
                text = text.replace(f" {old_word} ", f" {new_word} ")
            lines_by_bank[bank] = text.split("\n")
    return _parse_banks(lines_by_bank)


def _parse_banks(lines_by_bank: _Sections) -> dict[str, list[Entry]]:
    return {bank: [_parse_entry(line) for line in lines] for bank, lines in lines_by_bank.items()}


@cache
def _parse_entry(line: str) -> Entry:
    return tuple(map(parse_template, line.split(" :: ")))
