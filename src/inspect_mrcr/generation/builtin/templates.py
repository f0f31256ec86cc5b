"""The template language of the built-in pool. `wording/README.txt` gives its syntax."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import floor
from typing import cast

from inspect_mrcr.stable_random import StableRandom

# This replaces a space at the start or end of a literal. It splits rendered text into segments
# that recur in many passages, so that their token counts can be cached.
SEGMENT_SEPARATOR = "\0"


@dataclass(frozen=True, slots=True)
class _Placeholder:
    """A reference to a bank (a named list of entries), such as `<name>`, `<=Name>` or `<fact.2>`.

    Attributes:
        field_index: The 0-based index of the entry's field. `<fact.2>` has 1.
        reuses_text: Whether it has `=`, which repeats the text of the previous `<=bank>`.
    """

    bank: str
    field_index: int
    reuses_text: bool
    is_capitalized: bool


# A list holds alternatives, of which one is chosen. A tuple holds nodes to concatenate.
type _Node = str | _Placeholder | list[Template]
type Template = str | tuple[_Node, ...]

# One line of a bank, with a template for each of its fields.
type Entry = tuple[Template, ...]
type Banks = Mapping[str, list[Entry]]

_MARKUP_PATTERN = re.compile(r"(<[^<>]*>|[{|}])")
_PLACEHOLDER_PATTERN = re.compile(r"<(=?)([A-Za-z][a-z_]*)(?:\.([2-9]))?>")


def parse_template(source: str) -> Template:
    """Parse one field of an entry. Raises `ValueError` if its braces are unbalanced."""
    tokens = filter(None, _MARKUP_PATTERN.split(source.replace("/", "\n")))
    template, *other_alternatives = _parse_alternatives(tokens)
    if other_alternatives or any(tokens) or source.count("{") != source.count("}"):
        raise ValueError(f"The template {source!r} has an unmatched brace, or | outside braces.")
    return template


def _parse_alternatives(tokens: Iterator[str]) -> list[Template]:
    """Consume `tokens` up to the next unmatched `}`, and return the `|`-separated templates."""
    alternatives: list[list[_Node]] = [[]]
    for token in tokens:
        nodes = alternatives[-1]
        if token == "}":
            break
        if token == "|":
            alternatives.append([])
        elif token == "{":
            nodes.append(_parse_alternatives(tokens))
        elif token[0] == "<" and (match := _PLACEHOLDER_PATTERN.fullmatch(token)):
            equals_sign, name, field_number = match.groups()
            field_index = int(field_number or 1) - 1
            nodes.append(
                _Placeholder(name.lower(), field_index, equals_sign == "=", name[0].isupper())
            )
        else:
            literal = SEGMENT_SEPARATOR + token[1:] if token[0] == " " else token
            nodes.append(literal[:-1] + SEGMENT_SEPARATOR if literal[-1] == " " else literal)
    return [_merge_literals(nodes) for nodes in alternatives]


def _merge_literals(nodes: list[_Node]) -> Template:
    """Replace adjacent literal nodes with the list of all their combinations.

    Rendering then needs one random draw for the list, not one for each node.
    """
    merged_nodes: list[_Node] = []
    for node in nodes:
        if (
            merged_nodes
            and (heads := _list_literals(merged_nodes[-1]))
            and (tails := _list_literals(node))
        ):
            merged_nodes[-1] = [head + tail for head in heads for tail in tails]
        else:
            merged_nodes.append(node)
    if len(merged_nodes) == 1 and isinstance(merged_nodes[0], str):
        return merged_nodes[0]
    return tuple(merged_nodes) or ""


def _list_literals(node: _Node) -> list[str]:
    """Return the node's alternatives if they are all literal strings, and otherwise `[]`."""
    alternatives = node if isinstance(node, list) else [node]
    is_literal = all(isinstance(alternative, str) for alternative in alternatives)
    return cast(list[str], alternatives) if is_literal else []


class TemplateRenderer:
    """Renders the templates of one passage.

    An entry of a bank is drawn again only after all of the bank's entries have been used.
    """

    def __init__(self, banks: Banks, rng: StableRandom) -> None:
        self._banks = banks
        self._random = rng.random
        self._unused_entries: dict[str, list[Entry]] = {}
        self._last_entries: dict[str, Entry] = {}
        self._reused_texts: dict[str, str] = {}

    def render_template(self, template: Template) -> str:
        """Return random text for `template`, in which some spaces are `SEGMENT_SEPARATOR`."""
        # This is the generator's inner loop. It uses `type`, which is faster than a failing
        # `isinstance`, and tests for literals to avoid recursive calls.
        if type(template) is str:
            return template
        rendered_text = ""
        for node in template:
            if type(node) is _Placeholder:
                bank = node.bank
                if node.field_index:
                    choice = self._last_entries[bank][node.field_index]
                elif node.reuses_text and bank in self._reused_texts:
                    choice = self._reused_texts[bank]
                else:
                    entries = self._unused_entries.get(bank)
                    if not entries:
                        entries = self._unused_entries[bank] = self._banks[bank].copy()
                    entry = entries.pop(floor(self._random() * len(entries)))
                    self._last_entries[bank], choice = entry, entry[0]
                text = choice if type(choice) is str else self.render_template(choice)
                if node.reuses_text:
                    self._reused_texts[bank] = text
                rendered_text += text[0].upper() + text[1:] if node.is_capitalized else text
            elif type(node) is list:
                choice = node[floor(self._random() * len(node))]
                rendered_text += choice if type(choice) is str else self.render_template(choice)
            elif type(node) is str:
                rendered_text += node
        return rendered_text
