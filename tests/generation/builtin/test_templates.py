import pytest

from inspect_mrcr.generation.builtin.templates import (
    SEGMENT_SEPARATOR,
    TemplateRenderer,
    parse_template,
)
from inspect_mrcr.stable_random import StableRandom


def render_with_many_seeds(source, banks):
    """Return the distinct texts that 99 seeds give for the template `source`."""
    renderers = (TemplateRenderer(banks, StableRandom(seed)) for seed in range(99))
    texts = (renderer.render_template(parse_template(source)) for renderer in renderers)
    return {text.replace(SEGMENT_SEPARATOR, " ") for text in texts}


def test_renderer_repeats_text_of_equals_placeholder_and_draws_entries_without_replacement():
    banks = {
        "name": [(parse_template("{ann|bo|cy}"),)],
        "pet": [("cat", "purrs"), ("dog", "barks")],
    }
    assert render_with_many_seeds("<=Name>, <=name>: <pet> <pet.2>/<pet> <pet.2>", banks) == {
        f"{name.title()}, {name}: {pets}"
        for name in ("ann", "bo", "cy")
        for pets in ("cat purrs\ndog barks", "dog barks\ncat purrs")
    }


def test_renderer_draws_every_alternative_when_nested_or_empty():
    assert render_with_many_seeds("a{ b{c|d}|}.", {}) == {"a bc.", "a bd.", "a."}


@pytest.mark.parametrize("source", ["{a|b", "a|b", "a}", "a}b{c"])
def test_parse_template_raises_when_braces_are_unbalanced(source):
    with pytest.raises(ValueError, match="brace"):
        parse_template(source)
