"""From a seed to a program's text, and from a failing program to a small one."""

import itertools
import random
import re
from dataclasses import dataclass, replace
from textwrap import indent

from programs import statements as tables

_HEADS = {
    "prepare": "def prepare(self):",
    "forward": "def forward(self, x, y):",
    "caller": "def caller(model, x, y, see):",
}


@dataclass(frozen=True)
class Statement:
    """Lines of `function`. Shrinking tries each text of `simpler` in their place, and "" drops them."""

    function: str
    text: str
    simpler: tuple[str, ...] = ("",)
    template: str = ""


def source(program):
    bodies = {name: "\n".join(s.text for s in program if s.function == name and s.text) for name in _HEADS}
    return "\n".join(f"{_HEADS[name]}\n{indent(body, '    ')}\n" for name, body in bodies.items() if body)


def generate(seed, longest=6):
    """A list of statements. Any int or string is a seed. Forward has up to `longest` of its own choice."""
    rng, numbers = random.Random(seed), itertools.count()

    def fill(template):
        """The text, and those of the statements that are nested in it."""
        fields = {name: rng.choice(choices) for name, choices in tables.FIELDS.items()} | {"n": next(numbers)}
        nested = []

        def nest(match):
            text, inner = fill(rng.choice(tables.COMPUTE if match[2] == "pure" else rng.choice(tables.FORWARD)))
            nested.extend([text, *inner])
            return indent(text, match[1])

        return re.sub(r"( *)\{(body|pure)\}", nest, template).format(**fields), nested

    def some(function, counts, *choices):
        for _ in range(rng.choice(counts)):
            text, nested = fill(template := rng.choice(rng.choice(choices)))
            yield Statement(function, text, ("", *nested), template)

    def one(function, table):
        return Statement(function, fill(template := rng.choice(table))[0], (table[0],), template)

    return [
        *some("prepare", [0, 0, 1], tables.PREPARE),
        *(Statement("forward", text) for text in tables.START),
        *some("forward", range(1, longest + 1), *tables.FORWARD),
        one("forward", tables.RETURN),
        one("caller", tables.ARGUMENTS),
        *some("caller", [0, 0, 1], tables.BEFORE),
        one("caller", tables.CALL),
        Statement("caller", "loss = 0", ()),
        *some("caller", [0, 1, 1, 2], tables.AFTER),
        Statement("caller", "backward(loss + score(p, q), retain_graph=False)"),
        Statement("caller", "see(p, q, x, y)"),
    ]


def shrink(program, fails):
    """Drop and simplify statements for as long as `fails(source)` holds."""
    program, before = list(program), None
    while program != before:
        before = list(program)
        for index, statement in reversed(list(enumerate(before))):
            for text in itertools.takewhile(statement.text.__ne__, statement.simpler):
                trial = [*program[:index], replace(statement, text=text), *program[index + 1 :]]
                if fails(source(trial)):
                    program = trial
                    break
    return program
