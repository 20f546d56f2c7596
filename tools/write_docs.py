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
    yield f"# Operators with rules\n\n{NOTICE}\n"
    yield inspect.cleandoc("""
        A name stands for its function, its method and its in-place form. Functions that torch writes in Python, such
        as `multi_head_attention_forward` and `normalize`, run step by step on the rules below. Every other operator is
        right too, by a slower way, and so is a use of these that its rule does not cover. `abreast.explain()` lists
        those.

        The paths that PyTorch's own samples of each operator take are listed for
        [split](../tests/split/fallbacks.txt) and [stacked](../tests/stacked/fallbacks.txt) tensors, and the tests hold
        the code to both lists. After a change to a rule, `REWRITE_FALLBACKS=1 make sweep` rewrites them.
    """)
    yield "\n## Split tensors\n\nWithout a rule, the operands are gathered on one device.\n"
    yield from _table(Split.rules)
    yield "\n## Stacked tensors\n\nWithout a rule, the operator runs under `torch.vmap`, or else member by member.\n"
    yield inspect.cleandoc("""
        If a rule fails on arguments that torch accepts, that is a bug in abreast. The operator then runs member by
        member, and a `RuntimeWarning` at your line gives the rule's error. If the operator writes in place, the
        attempt is undone and the whole call runs member by member.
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


def _entry(name: str, value: Any, made_by_users: bool = True) -> Iterator[str]:
    yield f"## `{name}`\n"
    if made_by_users:
        yield f"```text\n{_signature(name, value)}\n```\n"
    yield f"{_prose(value)}\n"
    owners = [owner for owner in getattr(value, "__mro__", ()) if owner.__module__.startswith("abreast")]
    members = {key: member for owner in reversed(owners) for key, member in vars(owner).items() if key[0] != "_"}
    for key, member in members.items():
        if isinstance(member, property) and member.__doc__:
            yield f"**`.{key}`** {_prose(member)}\n"
        elif (inspect.isfunction(member) or isinstance(member, classmethod)) and member.__doc__:
            yield f"**`{_signature(f'.{key}', getattr(value, key))}`** {_prose(getattr(value, key))}\n"


def api() -> Iterator[str]:
    yield f"# API reference\n\n{NOTICE}\n"
    yield "These names and those of [`abreast.integrations`](ecosystem.md) are all that is public."
    yield "In shapes, N counts members or weights, B the batch and C channels.\n"
    for name in abreast.__all__:
        value = getattr(abreast, name)
        if inspect.ismodule(value):
            for inner in value.__all__:
                yield from _entry(f"{name}.{inner}", getattr(value, inner))
        else:
            yield from _entry(name, value, made_by_users=value is not abreast.SlowPathWarning)
        if value is abreast.explain:
            yield from _entry("report", Report, made_by_users=False)
            yield from _entry("report.fallbacks[i]", Fallback, made_by_users=False)


def pages() -> dict[Path, str]:
    return {DOCS / f"{page.__name__}.md": "\n".join(page()).rstrip() + "\n" for page in (operators, api)}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
