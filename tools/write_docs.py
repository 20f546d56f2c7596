"""Writes the pages that come from the code: the API reference, and the operators that have rules."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import abreast
from abreast._dispatch.rules import Rules
from abreast._explain.report import Fallback, Report
from abreast._split.tensor import Split
from abreast._stacked.tensor import Stacked

DOCS = Path(__file__).resolve().parents[1] / "docs"
NOTICE = "<!-- `make docs` writes this page from the code. -->"


def _table(rules: Rules) -> Iterator[str]:
    """A row for each module of rules."""
    families: dict[str, set[str]] = {}
    for entry in rules.entries:
        shown, module = {re.sub(r"^(torch|Tensor|F|VF|nn)\.", "", name) for name in entry.names}, entry.rule.__module__
        family = module.rpartition(".")[2].replace("_", " ") if ".rules." in module else "other"
        families.setdefault(family, set()).update(name for name in shown if not re.match("_[a-z]", name))
    yield "| Family | Operators |\n|---|---|"
    for family, names in sorted(families.items()):
        if names:
            yield f"| {family.capitalize()} | {', '.join(f'`{name}`' for name in sorted(names))} |"


def operators() -> Iterator[str]:
    yield f"# Operators that run in parallel\n\n{NOTICE}\n"
    yield inspect.cleandoc("""
        These operators have a **rule**: code that runs them on all devices, or for all members, at once. Any other
        operator is right too, but slower, and `abreast.explain()` lists it.

        ```python
        import torch

        import abreast

        x = abreast.split(torch.randn(6, 4), ["cpu", "cpu"])
        with abreast.explain() as report:
            x.cumsum(1)  # Each device works on its own rows.
            x.cumsum(0)  # The rule does not cover the batch axis, so the rows are gathered first.
        assert [(each.operator, each.count) for each in report.fallbacks] == [("cumsum", 1)]
        ```

        **GPU status:** no rule has run on a GPU. They are tested against plain PyTorch on the CPU and on simulated
        devices.

        A name stands for its function, its method and its in-place form. Functions that torch writes in Python, such
        as `multi_head_attention_forward` and `normalize`, run step by step on these rules.

        Two files list which uses of each operator are slow, over PyTorch's own test samples: one for
        [DataParallel](../tests/split/fallbacks.txt) and one for [Ensemble](../tests/stacked/fallbacks.txt). After a
        change to a rule, `REWRITE_FALLBACKS=1 make sweep` rewrites them.
    """)
    yield "\n## On a split batch\n"
    yield "These serve `DataParallel`, and `ModelParallel`'s replicas and micro-batches. Without a rule, the operands"
    yield "are gathered on one device.\n"
    yield from _table(Split.rules)
    yield "\n## In an Ensemble\n"
    yield inspect.cleandoc("""
        These also serve `call_each`. Without a rule, the operator runs under `torch.vmap`, or else member by member.

        If a rule fails on arguments that torch accepts, that is a bug in abreast. The operator then runs member by
        member, and a `RuntimeWarning` at your line gives the rule's error. If the operator writes in place, the
        whole call starts again, member by member.
    """)
    yield ""
    yield from _table(Stacked.rules)


def _signature(name: str, value: Any) -> str:
    signature = inspect.signature(value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    text = name + re.sub(r"<class '([\w.]+?)(\.adam)?\.(\w+)'>", r"\1.\3", str(inspect.Signature(parameters)))
    return textwrap.fill(text, 116, subsequent_indent="    ")


def _prose(value: Any) -> str:
    """A docstring, with its sections as lists."""
    text = re.sub(r"\n {8}(?=\S)", "\n  ", inspect.getdoc(value) or "")
    text = re.sub(r"^(Args|Attributes|Raises):\n", lambda m: "" if m[1] == "Args" else f"{m[1]}:\n\n", text, flags=re.M)
    return re.sub(r"^ {4}([\w.]+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.M).replace("Returns:\n    ", "Returns ")


def _entry(name: str, value: Any, described: dict[Any, str], made_by_users: bool = True) -> Iterator[str]:
    """`described` has the entry of each method so far, so that an inherited one is not described again."""
    yield f"## `{name}`\n"
    if made_by_users:
        yield f"```text\n{_signature(name, value)}\n```\n"
    yield f"{_prose(value)}\n"
    owners = [owner for owner in getattr(value, "__mro__", ()) if owner.__module__.startswith("abreast")]
    members = {key: member for owner in reversed(owners) for key, member in vars(owner).items() if key[0] != "_"}
    repeated: dict[str, list[str]] = {}
    for key, member in members.items():
        if not (isinstance(member, (property, classmethod)) or inspect.isfunction(member)) or not member.__doc__:
            continue
        if described.setdefault(member, name) != name:
            repeated.setdefault(described[member], []).append(f"`.{key}`")
        elif isinstance(member, property):
            yield f"**`.{key}`** {_prose(member)}\n"
        else:
            yield f"**`{_signature(f'.{key}', getattr(value, key))}`** {_prose(getattr(value, key))}\n"
    for owner, keys in repeated.items():
        yield textwrap.fill(f"As for [`{owner}`](#{owner.replace('.', '').lower()}): {', '.join(keys)}.", 120) + "\n"


def api() -> Iterator[str]:
    yield f"# API reference\n\n{NOTICE}\n"
    yield inspect.cleandoc("""
        These names, and those of [`abreast.integrations`](ecosystem.md), are all that is public. `help` shows the
        same text:

        ```python
        import abreast

        help(abreast.each)
        ```

        **GPU status:** none of these has run on a GPU. Each tool's page says how it is tested.

        In shapes, N counts members or weights, B the batch and C channels.
    """)
    yield ""
    described: dict[Any, str] = {}
    for name in abreast.__all__:
        value = getattr(abreast, name)
        if inspect.ismodule(value):
            for inner in value.__all__:
                yield from _entry(f"{name}.{inner}", getattr(value, inner), described)
        else:
            yield from _entry(name, value, described, made_by_users=value is not abreast.SlowPathWarning)
        if value is abreast.explain:
            yield from _entry("report", Report, described, made_by_users=False)
            yield from _entry("report.fallbacks[i]", Fallback, described, made_by_users=False)


def pages() -> dict[Path, str]:
    return {DOCS / f"{page.__name__}.md": "\n".join(page()).rstrip() + "\n" for page in (operators, api)}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
