"""The words that the demo model knows."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("circle", "square")
DIRECTIONS = ("left", "right", "up", "down")


class Prompt(NamedTuple):
    colour: str
    shape: str
    direction: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} moving {self.direction}"


PROMPTS = tuple(itertools.starmap(Prompt, itertools.product(COLOURS, SHAPES, DIRECTIONS)))


def unnamed_attributes(words: Collection[str]) -> list[str]:
    """Which of colour, shape and direction are missing from the words that the tokenizer kept."""
    choices = zip(Prompt._fields, (COLOURS, SHAPES, DIRECTIONS), strict=True)
    return [attribute for attribute, known in choices if set(known).isdisjoint(words)]
