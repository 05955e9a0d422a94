"""As much of CuPy as the core touches, on the host's memory. It runs no kernel."""

from types import SimpleNamespace

import numpy as np


class OnCard:
    """Stands in for a CuPy array. Like CuPy's, its flags do not say whether it is aligned."""

    def __init__(self, values, card=0):
        self.host, self.device = np.asarray(values), Device(card)
        self.data = SimpleNamespace(ptr=self.host.ctypes.data, device_id=card, owner=self)
        self.flags = SimpleNamespace(c_contiguous=self.host.flags.c_contiguous)

    def __getattr__(self, name):
        if name in ("dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides"):
            return getattr(self.host, name)
        if name in ("astype", "copy", "reshape", "view"):
            method = getattr(self.host, name)
            return lambda *given, **named: OnCard(method(*given, **named), self.device.id)
        raise AttributeError(name)

    def __setitem__(self, key, value):
        self.host[key] = value.host

    def __dlpack__(self):
        raise NotImplementedError


class Foreign:
    """Stands in for another library's array on a card."""

    def __init__(self, host):
        self.host = host

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self):
        raise NotImplementedError


class _ArrayType(type):
    def __instancecheck__(cls, value):
        return isinstance(value, OnCard)

    def __call__(cls, shape, dtype, data, strides):
        form = {"shape": shape, "strides": strides, "typestr": np.dtype(dtype).str}
        interface = form | {"data": (data.ptr, False), "version": 3}
        return OnCard(np.asarray(SimpleNamespace(__array_interface__=interface)), data.device_id)


cards = [0]
"""The last is the current one."""


class Device:
    def __init__(self, number=None):
        self.id = cards[-1] if number is None else number

    def __enter__(self):
        cards.append(self.id)

    def __exit__(self, *_):
        cards.pop()


def fake_cupy():
    """Return the module. Its `log` lists what has been done with streams."""
    log = []

    class Stream:
        @classmethod
        def from_external(cls, other):
            stream = cls()
            stream.ptr = other.__cuda_stream__()[1]
            return stream

        def __enter__(self):
            log.append(f"stream {self.ptr} on card {cards[-1]}")

        def __exit__(self, *_):
            pass

        def synchronize(self):
            log.append("wait")

    runtime = SimpleNamespace(
        getDevice=lambda: cards[-1], getDeviceProperties=lambda _: {"name": b"card"}
    )
    return SimpleNamespace(
        log=log,
        ndarray=_ArrayType("ndarray", (), {}),
        asarray=lambda a, dtype=None: (
            a if isinstance(a, OnCard) else OnCard(np.asarray(a, dtype), cards[-1])
        ),
        empty=lambda shape, dtype: OnCard(np.empty(shape, dtype), cards[-1]),
        zeros=lambda shape, dtype: OnCard(np.zeros(shape, dtype), cards[-1]),
        from_dlpack=lambda foreign: OnCard(foreign.host),
        cuda=SimpleNamespace(
            Device=Device, Stream=Stream, get_current_stream=Stream, runtime=runtime
        ),
    )
