"""Frozen arrays, and the forms that kernels derive from them.

The forms are kept by the object that owns the array's memory, at the end of every view's chain of
bases. So they go when the last view does, and no array is ever recognised by its address alone.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import numpy as np

from .arrays import Array, address_of, as_array, check_dtype
from .errors import INPUT_ERRORS, raise_named
from .tree import leaves

F = TypeVar("F")

# Ever new views of one array must not fill the memory. Beyond this many forms, the oldest go
# while all of them exceed this multiple of its size. Winograd's form of float16 takes 8 times.
_FORMS_ALWAYS_KEPT = 8
_MOST_GROWTH = 16


class _Owner:
    """Holds a frozen array's memory. It offers no writable buffer, so no view can be thawed."""

    def __init__(self, private: Array) -> None:
        self._private = private
        self._forms: dict[Hashable, tuple[object, int]] = {}
        self._address = address_of(private)
        self._whole: Callable[[], Array] = lambda: None
        self.__array_interface__ = {
            "version": 3,
            "shape": (private.nbytes,),
            "typestr": "|u1",
            "data": (self._address, True),
        }

    def whole(self) -> Array:
        """Return the frozen array."""
        like = self._private
        array = np.ndarray(like.shape, like.dtype, np.asarray(self), strides=like.strides)
        self._whole = weakref.ref(array)
        return array

    def address_of(self, view: Array) -> int:
        """Return a view's address. Asking NumPy would take a fifth of a small call's time."""
        return self._address if view is self._whole() else address_of(view)

    def form(self, key: Hashable, make: Callable[[], object]) -> object:
        # With no lock, neither a fork nor Ctrl-C can leave one held. Threads that miss together
        # each make the form, and all use the first one to be finished.
        kept = self._forms.get(key)
        if kept is None:
            made = make()
            size = sum(getattr(part, "nbytes", 0) for part in leaves(made))
            kept = self._forms.setdefault(key, (made, size))
            self._trim()
        return kept[0]

    def _trim(self) -> None:
        forms = self._forms.copy()
        excess = sum(size for _, size in forms.values()) - _MOST_GROWTH * self._private.nbytes
        for key in list(forms)[:-_FORMS_ALWAYS_KEPT]:
            if excess <= 0:
                break
            excess -= forms[key][1]
            self._forms.pop(key, None)


def freeze(array: Array) -> Array:
    """Return a read-only copy of an array, of which kernels may keep a packed form while it lives.

    Freeze a layer's weights once, and they are not packed again at every call. The copy is an
    ordinary array, in the same memory order, and results have the same bits with it. Its views are
    frozen too, but its copies are plain. It must not be changed by other means, such as a tensor
    that shares its memory. CuPy has no read-only arrays, so there it is a plain copy.

    Example:
        >>> freeze([1.0, 2.0]).flags.writeable
        False
    """
    try:
        source = as_array("array", array)
        check_dtype("array", "any", source)
    except INPUT_ERRORS as error:
        raise_named("freeze", error)
    if not isinstance(source, np.ndarray):
        with source.device:
            return source.copy(order="K")
    # Kernels get other byte orders as copies, which would be plain.
    return _Owner(source.astype(source.dtype.newbyteorder("="), order="K")).whole()


def derived_form(array: Array, key: Hashable, make: Callable[[], F]) -> F | None:
    """Return what `make` first gave for this key and this view, or None if it is not frozen.

    A form is an array or a tuple. It must not refer to `array`, which could then never be freed.
    """
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if type(owner) is not _Owner:
        return None
    view = (owner.address_of(array), array.shape, array.strides, array.dtype)
    return cast(F, owner.form((key, view), make))
