"""Regenerate `long_pieces.txt`, with which the built-in pool counts tokens without a tokenizer.

A piece is one of the fragments, usually a word, into which `o200k_base` splits text before it
encodes the text. The file lists the pieces that encode to more than one token.

Run `python -m scripts.long_pieces` after editing a template file.
"""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

import tiktoken

from inspect_mrcr.generation.builtin.builtin_pool import (
    PIECE_PATTERN,
    TEMPLATE_DIRECTORY,
    BuiltinPool,
)
from inspect_mrcr.stable_random import StableRandom

HEADER_LINES = (
    "# The pieces of the wording that take more than one o200k_base token, after their count.",
    "# _ is a space and / a line break. Written by `python -m scripts.long_pieces`.",
)


def iter_passage_texts(passage_count: int, max_tokens: int) -> Iterator[str]:
    """Yield one built-in passage for each of `passage_count` random requests."""
    # The arguments of `StableRandom` are only a seed. Changing them changes the output file.
    pool, rng = BuiltinPool(), StableRandom(passage_count, 1, max_tokens, True)
    requests = pool.list_requests(has_styles=True, min_passages=1, max_tokens=max_tokens)
    for _ in range(passage_count):
        yield next(pool.iter_passages(rng.choice(requests), rng, max_tokens)).text


def write_long_pieces() -> None:
    """Write every piece that has more than one token in a large sample of passages."""
    encoding = tiktoken.get_encoding("o200k_base")
    pieces = {
        *PIECE_PATTERN.findall(text.replace("\n\n", "\n"))
        for max_tokens in (80, 170, 10_000)
        for text in iter_passage_texts(60_000, max_tokens)
    }
    pieces_by_token_count = defaultdict(list)
    for piece in sorted(pieces):
        if (token_count := len(encoding.encode(piece))) > 1:
            pieces_by_token_count[token_count].append(piece.replace(" ", "_").replace("\n", "/"))
    lines = [*HEADER_LINES]
    for token_count, escaped_pieces in sorted(pieces_by_token_count.items()):
        rows = textwrap.wrap(" ".join(escaped_pieces), width=96, break_on_hyphens=False)
        lines += [f"{token_count} {row}" for row in rows]
    (TEMPLATE_DIRECTORY / "long_pieces.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_long_pieces()
