"""Frozen arrays, and the forms that are kept for them."""

import copy
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opdeck import freeze
from opdeck.core.dtypes import FLOAT_TYPES, dtype_named
from opdeck.core.frozen import derived_form

VALUES = np.arange(16.0).reshape(4, 4)


def negated(array):
    return derived_form(array, "negated", lambda: -array)


@pytest.mark.parametrize("dtype", [*map(dtype_named, FLOAT_TYPES), np.int8, bool], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_it_is_an_ordinary_copy(dtype, shape):
    source = np.ones(shape, dtype)
    frozen = freeze(source)
    source[...] = 0
    assert type(frozen) is np.ndarray
    assert_array_equal(frozen, np.ones(shape, dtype), strict=True)
    assert negated(frozen.astype(float)) is None


def test_it_keeps_the_memory_order_and_takes_the_native_byte_order():
    source = np.arange(24, dtype=">f4").reshape(2, 3, 4).transpose(0, 2, 1)
    frozen = freeze(source)
    assert (frozen.strides, frozen.dtype) == (source.strides, np.float32)
    assert_array_equal(frozen, source)


def test_neither_it_nor_a_view_can_be_written_or_thawed():
    frozen = freeze(VALUES)
    for array in (frozen, frozen.T, frozen.base):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


@pytest.mark.parametrize("value", [None, "text", [1j], np.ma.masked_array([1.0])], ids=repr)
def test_what_no_op_takes_is_refused(value):
    with pytest.raises(TypeError, match=r"^freeze: array "):
        freeze(value)


def test_each_view_has_a_form_of_its_own_that_is_made_once():
    frozen = freeze(VALUES)
    views = [lambda a: a, np.transpose, np.ravel, lambda a: a[:2], lambda a: a[2:]]
    views += [
        lambda a: a[::-1],
        lambda a: a.view(np.int64),
        lambda a: np.broadcast_to(a[0], (4, 4)),
    ]
    for view in views:
        assert_array_equal(negated(view(frozen)), -view(VALUES), strict=True)
        assert negated(view(frozen)) is negated(view(frozen))
    assert derived_form(frozen, "other", lambda: (7,)) == (7,)


def test_copies_and_other_read_only_arrays_are_plain():
    frozen, read_only = freeze(VALUES), VALUES.view()
    read_only.flags.writeable = False
    pickled = [pickle.loads(pickle.dumps(frozen, protocol)) for protocol in (4, 5)]
    for plain in (frozen.copy(), copy.deepcopy(frozen), frozen + 0, read_only, *pickled):
        assert_array_equal(plain, VALUES)
        assert negated(plain) is None


def test_forms_last_exactly_as_long_as_the_last_view():
    frozen = freeze(VALUES)
    form, row = weakref.ref(negated(frozen)), frozen[0]
    del frozen
    assert form() is not None
    del row
    assert form() is None


def test_ever_new_views_do_not_fill_the_memory():
    frozen = freeze(np.zeros(1000))
    forms = [weakref.ref(negated(frozen[start:])) for start in range(100)]
    kept = [form() for form in forms if form() is not None]
    assert 15 * frozen.nbytes < sum(form.nbytes for form in kept) <= 16 * frozen.nbytes
    assert forms[-1]() is not None


def test_threads_that_miss_together_get_the_same_form():
    frozen, together = freeze(VALUES), threading.Barrier(4)

    def make():
        together.wait(timeout=60)
        return -frozen

    with ThreadPoolExecutor(4) as pool:
        forms = list(pool.map(lambda _: derived_form(frozen, "negated", make), range(4)))
    assert all(form is negated(frozen) for form in forms)
