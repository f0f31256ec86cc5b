"""Functions that partition items into groups. Groups and their members keep the input order."""

from collections.abc import Callable, Hashable, Iterable

from inspect_mrcr.stats.intervals import group_by_key


def group_by[Item, Key: Hashable](
    items: Iterable[Item], get_key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    """Group `items` by the result of `get_key`."""
    return group_by_key((get_key(item), item) for item in items)


def group_compatible[Item](
    items: Iterable[Item], find_conflicts: Callable[[Item, Item], object]
) -> list[list[Item]]:
    """Partition `items` into groups in which no two members conflict.

    Each item joins the first group in which it conflicts with no member, or else starts a new
    group. Use this instead of `group_by` if compatibility is not transitive: A and C can each be
    compatible with B and still conflict with each other, so no key can identify a group.

    Args:
        items: The items to partition.
        find_conflicts: Returns a truthy value, such as a non-empty dict of differences, if its two
            arguments must not be in the same group.
    """
    groups: list[list[Item]] = []
    for item in items:
        for group in groups:
            if not any(find_conflicts(member, item) for member in group):
                group.append(item)
                break
        else:
            groups.append([item])
    return groups
