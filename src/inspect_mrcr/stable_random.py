"""A seeded random number generator whose results are the same on every Python version."""

import random
from collections.abc import Iterable, Iterator, Sequence


class StableRandom:
    """A random number generator that is seeded with the string form of its arguments.

    Python guarantees a stable sequence for `random()`, but not for `choice` or `shuffle`, so
    every method here calls only `random()`.
    """

    def __init__(self, *seed_parts: object) -> None:
        self.random = random.Random("/".join(map(str, seed_parts))).random

    def draw_index(self, limit: int) -> int:
        """Return a uniformly random integer in `range(limit)`."""
        return int(self.random() * limit)

    def choice[Item](self, items: Sequence[Item]) -> Item:
        """Return a uniformly random element of `items`."""
        return items[int(self.random() * len(items))]

    def iter_shuffled[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items` in random order. A random number is drawn only as each item is read."""
        remaining = list(items)
        while remaining:
            index = int(self.random() * len(remaining))
            remaining[index], remaining[-1] = remaining[-1], remaining[index]
            yield remaining.pop()
