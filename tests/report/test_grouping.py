from inspect_mrcr.report.grouping import group_by, group_compatible


def test_group_by_keeps_input_order():
    assert list(group_by(["bb", "a", "cc"], len).items()) == [(2, ["bb", "cc"]), (1, ["a"])]


def test_group_compatible_checks_every_member_when_relation_is_not_transitive():
    # Numbers conflict if they differ by more than 1. So 3 is compatible with 2, but not with 1.
    assert group_compatible([2, 1, 3, 4], lambda a, b: abs(a - b) > 1) == [[2, 1], [3, 4]]
