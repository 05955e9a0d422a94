"""Binds pooling and unpooling to pyx/pooling.pyx."""

from typing import Any

from ..core.arrays import Array
from ..core.definition import Arguments
from .builds import Family, backend
from .threads import threads_for

_compiled = Family("pooling")


def _window(options: Arguments) -> tuple[Any, ...]:
    return options["kernel_size"], options["stride"], options["padding"], options.get("dilation")


def _slide(kernel: str, source: Array, target: Array, setting: Any, options: Arguments) -> None:
    if source.size and target.size:
        getattr(_compiled[source.dtype], kernel)(
            source,
            target,
            setting,
            _window(options),
            options["channels_last"],
            threads_for(source.size + target.size),
        )
    else:
        target.fill(0)


@backend.kernel("max_pool")
def _max_pool(x: Array, *, out: Any, **options: Any) -> None:
    y, indices = out if options["return_indices"] else (out, None)
    _slide("maximum", x, y, indices, options)


@backend.kernel("average_pool")
def _average_pool(x: Array, *, out: Array, **options: Any) -> None:
    _slide("total", x, out, options["count_include_pad"], options)


@backend.kernel("average_pool_backward")
def _average_pool_backward(dy: Array, x: Array, *, out: Array, **options: Any) -> None:
    _slide("spread", dy, out, options["count_include_pad"], options)


@backend.kernel("unpool")
def _unpool(x: Array, *, out: Array, **options: Any) -> None:
    _slide("spread", x, out, None, options)


@backend.kernel("unpool_backward")
def _unpool_backward(dy: Array, x: Array, *, out: Array, **options: Any) -> None:
    _slide("total", dy, out, None, options)


@backend.kernel("max_unpool")
def _max_unpool(x: Array, indices: Array, *, out: Array, channels_last: bool, **_: Any) -> None:
    if out.size:
        _compiled[x.dtype].scatter(x, indices, out, channels_last, threads_for(x.size + out.size))


@backend.kernel("max_pool_backward")
def _max_pool_backward(dy: Array, x: Array, indices: Array, **options: Any) -> None:
    _max_unpool(dy, indices, **options)


@backend.kernel("max_unpool_backward")
def _max_unpool_backward(
    dy: Array, x: Array, indices: Array, *, out: Array, channels_last: bool, **_: Any
) -> None:
    if out.size:
        _compiled[dy.dtype].gather(dy, indices, out, channels_last, threads_for(4 * out.size))
