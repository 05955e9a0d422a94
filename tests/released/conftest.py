"""What the tests of the first release's programs, plugins and files share."""

import configparser
import functools
import importlib
import inspect
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from ..conftest import python

FOLDER = Path(__file__).parent
FILES = FOLDER / "files"


@pytest.fixture(scope="session")
def with_plugin(tmp_path_factory):
    """Give a function that runs a new interpreter, for which pip has installed `plugin/`."""
    folder = tmp_path_factory.mktemp("released")
    source, site = shutil.copytree(FOLDER / "plugin", folder / "plugin"), folder / "site"
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")
    python("-m", "pip", "install", *offline, "--target", site, source)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return functools.partial(python, PYTHONPATH=path)


def answer(output):
    """Read the JSON on the last line that a script printed."""
    return json.loads(output.splitlines()[-1])


@functools.cache
def surface(module):
    """Map a module's released names to their released signatures, or to None for no call."""
    sections = configparser.ConfigParser(delimiters="(", allow_no_value=True, interpolation=None)
    sections.optionxform = str
    sections.read(FOLDER / "surface.txt", encoding="utf-8")
    return {name: rest and _signature(rest[:-1]) for name, rest in sections[module].items()}


def _signature(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None", {"float32": np.float32}))


def assert_surface_kept(module_name):
    """Require every released name of a module to be public, and to take every released call."""
    module = importlib.import_module(module_name)
    for name, released in surface(module_name).items():
        assert name.partition(".")[0] in module.__all__
        found = functools.reduce(getattr, name.split("."), module)
        if released:
            _assert_extends(name, inspect.signature(found), released)


def _assert_extends(name, signature, released):
    def traits(parameters):
        return [(p.name, p.kind, type(p.default), p.default) for p in parameters]

    def positional(parameters):
        return [p.name for p in parameters if p.kind <= p.VAR_POSITIONAL]

    old, new = released.parameters.values(), signature.parameters.values()
    assert traits(p for p in new if p.name in released.parameters) == traits(old), name
    assert positional(new)[: len(positional(old))] == positional(old), name
    for added in (p for p in new if p.name not in released.parameters):
        gathers = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert gathers or added.default is not added.empty, f"{name} now requires {added.name}"
