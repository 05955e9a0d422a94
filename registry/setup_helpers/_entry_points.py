"""Writes the C that lists a library's entry points, from their signatures in Cython.

pyx/runtime/abi.pxd says what an entry point is, and which types its parameters can have.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

_SIGNATURE = re.compile(r"^cdef public void (\w+)\(\s*Call\* call,([^)]*)\) noexcept nogil:", re.M)

# A type's kind, the size that the run-time requires, and its member of the union `Argument`.
_TYPES = {
    "Array": ("ARRAY", "sizeof(stored)", "array"),
    "AnyArray": ("ARRAY", "0", "array"),
    "IndexArray": ("INDEX_ARRAY", "0", "array"),
    "Arrays": ("ARRAYS", "0", "arrays"),
    "Integers": ("INTEGERS", "0", "integers"),
    "Numbers": ("NUMBERS", "0", "numbers"),
    "const char*": ("TEXT", "0", "text"),
    "Py_ssize_t": ("INTEGER", "0", "integer"),
    "int": ("INTEGER", "0", "integer"),
    "bint": ("INTEGER", "0", "integer"),
    "double": ("NUMBER", "0", "number"),
}
_PUBLIC_TYPES = ("Array", "Numbers", "Py_ssize_t", "int", "bint", "double")


class EntryPoint(NamedTuple):
    """A function's name, and the type and name of each parameter after its `Call*`."""

    name: str
    parameters: list[tuple[str, str]]


def find_entry_points(source: str) -> list[EntryPoint]:
    """List the entry points of a Cython file."""
    code = re.sub(r"#.*", "", source)
    found = [
        EntryPoint(name, re.findall(r"(\w[^,]*?)\s+(\w+)\s*(?:,|$)", parameters))
        for name, parameters in _SIGNATURE.findall(code)
    ]
    if len(found) != code.count("cdef public"):
        raise ValueError(
            "write an entry point as `cdef public void name(Call* call, ...) noexcept nogil:`"
        )
    return found


def check_public(entry: EntryPoint) -> None:
    """Refuse a plugin's entry point unless `CpuModule.run` is documented to call it."""
    for type_name, parameter in entry.parameters:
        is_pointer = type_name.endswith("*") and type_name not in _TYPES
        if not (is_pointer or type_name in _PUBLIC_TYPES):
            raise ValueError(
                f"{entry.name}'s parameter {parameter} is a {type_name}, but must be a pointer or "
                f"one of {', '.join(_PUBLIC_TYPES)}"
            )
    if [type_name for type_name, _ in entry.parameters[-1:]] != ["int"]:
        raise ValueError(f"{entry.name}'s last parameter must be `int threads`")


def _passing(type_name: str, argument: str) -> tuple[str, str, str]:
    """Return a parameter's kind and size, and the expression that reads it from `argument`."""
    if type_name in _TYPES:
        kind, size, member = _TYPES[type_name]
        return kind, size, f"{argument}.{member}"
    if type_name.endswith("*"):
        return "ARRAY", f"sizeof({type_name[:-1]})", f"{argument}.array.data"
    return "FIELDS", f"sizeof({type_name})", f"*(const {type_name} *){argument}.fields"


def describe(entry: EntryPoint) -> str:
    """Return the definition of an entry point's `EntryPoint`, which must follow the function."""
    name, rows, values = entry.name, [], ["call"]
    for number, (type_name, parameter) in enumerate(entry.parameters):
        kind, size, value = _passing(type_name, f"given[{number}]")
        rows.append(f'{{"{parameter}", {kind}_ARGUMENT, {size}}}')
        values.append(value)
    return f"""
static void run_{name}(Call *call, const Argument *given) {{ {name}({", ".join(values)}); }}
static const Parameter {name}_parameters[] = {{{", ".join(rows)}}};
const EntryPoint {name}_entry = {{"{name}", run_{name}, {name}_parameters, {len(rows)}}};
"""


def library_module(module: str, entries: Iterable[EntryPoint]) -> str:
    """Return a Python module with `abi_version`, and `entry_points`, a capsule of the list."""
    names = [f"{entry.name}_entry" for entry in entries]
    return f"""#include "runtime/abi.h"

extern const EntryPoint {", ".join(names)};
static const EntryPoint *entries[] = {{{", ".join(f"&{name}" for name in names)}, NULL}};
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{module}"}};

PyMODINIT_FUNC PyInit_{module}(void) {{
    PyObject *capsule = PyCapsule_New(entries, ENTRY_POINTS_CAPSULE, NULL);
    PyObject *module = capsule ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddObjectRef(module, "entry_points", capsule)) Py_CLEAR(module);
    if (module && PyModule_AddIntConstant(module, "abi_version", ABI_VERSION)) Py_CLEAR(module);
    Py_XDECREF(capsule);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}}
"""
