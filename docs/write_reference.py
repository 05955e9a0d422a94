"""Writes docs/ops.md from the ops' definitions. `make docs` runs it, and a test holds it fresh."""

import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import opdeck
from opdeck.cli.info import call_form

PAGE = Path(__file__).with_name("ops.md")
TITLES = {
    "roi": "Regions",
    "sampling": "Sampling at given points",
    "detection": "Detection",
    "pooling": "Pooling and unpooling",
    "resizing": "Resizing",
    "convolution": "Convolution",
    "products": "Matrix products",
    "attention": "Attention",
    "lookups": "Lookups and sparse products",
    "sequences": "Permutations and sequences",
    "losses": "Softmax and losses",
    "ctc": "Connectionist temporal classification",
    "sampled_loss": "Losses for large vocabularies",
    "normalisation": "Normalisation",
    "elementwise": "Elementwise",
    "optimisers": "Optimisers",
}
INTRODUCTION = """\
# Op reference

<!-- Generated from the ops' docstrings by `make docs`. -->

[The rules for every op](usage.md#rules-for-every-op) cover dtypes, layouts, `out=` and errors.
"""


def _section(title: str, body: str) -> str:
    if title == "Args":
        entries = re.split(r"\n(?=\S)", body)
        rows = (re.sub(r"\s+", " ", entry).split(": ", 1) for entry in entries)
        table = "\n".join(f"| `{name}` | {text.replace('|', '&#124;')} |" for name, text in rows)
        return f"| Argument | |\n|---|---|\n{table}"
    return f"```pycon\n{body}\n```" if title == "Example" else f"{title}: {body}"


def _entry(op: opdeck.Op[..., Any]) -> Iterator[str]:
    yield f"### {op.name}"
    yield f"```text\n{textwrap.fill(call_form(op), 96, subsequent_indent='    ')}\n```"
    prose, *sections = re.split(r"\n\n(\w+):\n", inspect.cleandoc(op.__doc__ or ""))
    yield prose
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        yield _section(title, textwrap.dedent(body))
    if gradient := op._definition.gradient:
        yield f"`vjp` gives the gradient of {', '.join(f'`{name}`' for name in gradient.wrt)}."


def reference() -> str:
    """Return the page's text."""
    everything = [getattr(opdeck.ops, name) for name in opdeck.ops.__all__]
    families = {
        title: [op for op in everything if op.__module__.split(".")[2] == family]
        for family, title in TITLES.items()
    }
    assert sum(map(len, families.values())) == len(everything), "a family has no title"
    index = (
        f"- {title}: {', '.join(f'[`{op.name}`](#{op.name})' for op in ops)}"
        for title, ops in families.items()
    )
    parts = [INTRODUCTION.rstrip(), "\n".join(index)]
    for title, ops in families.items():
        parts += [f"## {title}", *itertools.chain.from_iterable(map(_entry, ops))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
