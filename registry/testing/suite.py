"""`conformance_tests`: the kit as a pytest test for each op, back end and sample."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..core.arrays import require_gpu
from ..core.audit import faults_around
from ..core.backend import Backend, backends
from ..core.definition import Samples
from ..core.dispatch import REFERENCE, loadable_backends, obstacle
from ..core.errors import DispatchError, MismatchError
from ..core.op import Op, ops
from .cases import ExtraSamples, as_samples, samples_of
from .kit import EMULATOR, AllDeclinedError, Part, api_of, check_by_api, pinned


def conformance_tests(
    op: Op[..., Any] | str,
    backends: Iterable[Backend | str] | None = None,
    *,
    samples: ExtraSamples = (),
    seed: int = 0,
) -> Callable[..., None]:
    """Return a parametrised pytest test that does the work of `check`, a sample at a time.

    Assign it to a name that pytest collects: `test_softcap = conformance_tests("softcap")`. The
    reference's gradient and each back end's workload have a test too. One is skipped if its
    kernel declines, or if the machine lacks a GPU or the emulator's compiler.

    Args:
        op: An op, or its name.
        backends: By default all that have a kernel for it, the emulator included, or else the
            reference.
        samples: More samples, as for `check`.
        seed: Seeds the samples.
    """
    import pytest

    found = op if isinstance(op, Op) else ops.find(op)
    definition, extra = found._definition, as_samples(samples)
    cases: list[Any] = []
    if definition.gradient and not definition.gradient.surrogate:
        cases.append(pytest.param(REFERENCE, "gradient", id="reference-gradient"))
    for backend in _chosen(found, backends):
        api = api_of(pinned(definition, backend, backend.device))
        count = len(samples_of(definition, np.random.default_rng(seed), api, extra))
        cases += [pytest.param(backend, n, id=f"{backend.name}-sample{n}") for n in range(count)]
        if definition.workload and api > 1 and backend is not REFERENCE:
            cases.append(pytest.param(backend, "workload", id=f"{backend.name}-workload"))

    @pytest.mark.parametrize(("backend", "part"), cases)
    def test(backend: Backend, part: Part) -> None:
        if reason := _why_it_cannot_run(backend):
            pytest.skip(reason)
        try:
            report, _ = check_by_api(found, backend, seed, extra, part)
        except AllDeclinedError as error:
            if part == 0 and _declines_all(found, backend, seed, extra):
                raise
            pytest.skip(str(error))
        if part == "workload" and not report.passed:
            pytest.skip(f"{backend.name} does not take the workload")

    return test


def _chosen(op: Op[..., Any], given: Iterable[Backend | str] | None) -> Iterator[Backend]:
    if given is None:
        if fault := next(faults_around(op._definition.qualified_name), None):
            raise fault
        able = [b for b in loadable_backends() if not obstacle(b, op._definition, b.device)]
        yield from [backend for backend in able if backend is not REFERENCE] or [REFERENCE]
        return
    for item in [given] if isinstance(given, (Backend, str)) else given:
        backend = item if isinstance(item, Backend) else backends.find(item)
        if reason := obstacle(backend, op._definition, backend.device):
            raise DispatchError(f"{backend.name} cannot run {op.name}: {reason}")
        yield backend


def _declines_all(op: Op[..., Any], backend: Backend, seed: int, extra: Samples) -> bool:
    try:
        check_by_api(op, backend, seed, extra)
    except AllDeclinedError:
        return True
    except MismatchError:  # Another sample's test shows that.
        pass
    return False


def _why_it_cannot_run(backend: Backend) -> str | None:
    if backend.name == EMULATOR:
        from .emulator import compiler

        return compiler.obstacle()
    try:
        if backend.device == "cuda":
            require_gpu()
    except DispatchError as error:
        return str(error)
    return None
