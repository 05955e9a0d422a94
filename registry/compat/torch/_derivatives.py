"""The derivatives of an op's two operators, for autograd and for `torch.func`.

`torch.library` registers a formula that only autograd's reverse mode can use. Under any other
transform, the same formula is reached through a `torch.autograd.Function`, which is slower to call.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from ... import ops
from ...core.definition import Definition
from ._calls import Call, parse

_LINEAR = {
    op._definition
    for op in (
        ops.adaptive_average_pool,
        ops.average_pool,
        ops.col2im,
        ops.dropout,
        ops.embedding,
        ops.im2col,
        ops.max_unpool,
        ops.multiscale_roi_align,  # Unless it takes maxima.
        ops.permutate,
        ops.resize,
        ops.roi_align_rotated,
        ops.roi_average_align,
        ops.roi_average_pool,
        ops.shift,
        ops.transpose_sequence,
        ops.unpool,
    )
}
"""The ops that are linear in their one differentiable argument."""


def is_transformed() -> bool:
    """Tell whether `torch.func`, or autograd's forward mode, is at work."""
    if forward_ad._current_level >= 0:
        return True
    if not torch._C._are_functorch_transforms_active():
        return False
    # `functionalize` has no rule for an `autograd.Function`, and needs none.
    functorch = torch._C._functorch
    stack = functorch.get_interpreter_stack()
    return any(level.key() != functorch.TransformType.Functionalize for level in stack)


@dataclass(frozen=True)
class Step:
    """A call of an op's operator, but for the tensors."""

    definition: Definition
    forward: Any
    pullback: Any
    text: str

    @property
    def call(self) -> Call:
        """The text, parsed."""
        return parse(self.definition, self.text)

    def __call__(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Run the operator, so that whatever differentiates can follow."""
        return _Transformable.apply(self, *tensors) if is_transformed() else self.run(tensors)

    def run(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Run the operator."""
        return self.forward(list(tensors), self.text)  # type: ignore[no-any-return]

    def remember(self, ctx: Any, tensors: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Note the outputs' kinds in `ctx`, and return the tensors that derivatives will need."""
        call = self.call
        results = len(outputs) - len(call.among(tensors, call.state))
        ctx.floating = [y.is_floating_point() for y in outputs[:results]]
        named = zip(call.owners, tensors, strict=True)
        return [tensor.clone() if name in call.state else tensor for name, tensor in named]

    def backward(self, ctx: Any, needs: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
        """Return the tensors' gradients, given the outputs'."""
        if self.definition.gradient is None:
            raise RuntimeError(f"{self.definition.name}: it has no gradient")
        owners = self.call.owners
        needed = set(itertools.compress(owners, needs))
        wrt = [name for name in self.definition.gradient.wrt if name in needed]
        incoming = list(itertools.compress(gradients, ctx.floating))
        pullback = PullbackStep(self, wrt, len(incoming))
        found = iter(pullback([*incoming, *ctx.saved_tensors]) if wrt else ())
        return [next(found) if name in wrt else None for name in owners]

    def jvp(self, tensors: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        """Return the outputs' tangents, given the tensors'."""
        wrt = self.linear_in(tensors, "derivative in forward mode")
        return self.with_data(tensors, wrt, self.call.among(tangents, wrt))

    def linear_in(self, tensors: Sequence[Any], wanted: str) -> tuple[str, ...]:
        """Name the argument that the call is linear in, or refuse the derivative that is wanted."""
        definition = self.definition
        takes_maxima = self.call.options(tensors, abstract=True).get("mode") == "max"
        if definition not in _LINEAR or takes_maxima or definition.gradient is None:
            raise RuntimeError(
                f"{definition.name}: it has no {wanted}: only built-in ops that are linear in "
                "their data have one"
            )
        return definition.gradient.wrt

    def with_data(
        self, tensors: Sequence[Any], names: Sequence[str], data: Sequence[Any]
    ) -> Sequence[Any]:
        """Run the operator with `data` in place of the arguments in `names`."""
        rest, named = iter(data), zip(self.call.owners, tensors, strict=True)
        return self([next(rest) if name in names else tensor for name, tensor in named])


@dataclass(frozen=True)
class PullbackStep:
    """A call of an op's pullback. Its tensors are `count` gradients, and then the op's own."""

    primal: Step
    wrt: list[str]
    count: int

    def __call__(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Run the operator, so that whatever differentiates can follow."""
        return _Transformable.apply(self, *tensors) if is_transformed() else self.run(tensors)

    def run(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Run the operator."""
        gradients, own = list(tensors[: self.count]), list(tensors[self.count :])
        return self.primal.pullback(gradients, own, self.primal.text, self.wrt)  # type: ignore[no-any-return]

    def remember(self, ctx: Any, tensors: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Return the tensors that derivatives will need."""
        return list(tensors[self.count :])

    def backward(self, ctx: Any, needs: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
        """A linear op's pullback is its transpose, whose own pullback is the op again."""
        own = ctx.saved_tensors
        wrt = self.primal.linear_in(own, "second derivative")
        return [*self.primal.with_data(own, wrt, gradients), *[None] * len(own)]

    def jvp(self, tensors: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        """Return the outputs' tangents, given the tensors'."""
        self.primal.linear_in(tensors, "second derivative")
        return self([*tangents[: self.count], *tensors])


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(step: Step | PullbackStep, *tensors: Any) -> tuple[Any, ...]:
        return tuple(step.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.step, *tensors = inputs
        saved = ctx.step.remember(ctx, tensors, output)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *ctx.step.backward(ctx, ctx.needs_input_grad[1:], gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        return tuple(ctx.step.jvp(ctx.saved_tensors, tangents))


@torch.library.custom_op("opdeck_functions::refuse_gradient", mutates_args=())  # type: ignore[untyped-decorator]
def _refuse_gradient(gradients: list[torch.Tensor], name: str) -> torch.Tensor:
    if any(gradient.any() for gradient in gradients):
        raise RuntimeError(f"{name}: it has no gradient")
    return gradients[0].new_zeros(())


_refuse_gradient.register_fake(lambda gradients, name: gradients[0].new_empty(()))


def register_refusal(definition: Definition, forward: Any) -> None:
    """Have an op with no gradient refuse one only when a backward pass that needs it runs.

    `torch.compile` traces that pass beforehand, and feeds it zeros for the results that go unused.
    """

    def set_up(ctx: Any, inputs: tuple[list[Any], str], output: list[Any]) -> None:
        ctx.forms = [(tensor.shape, tensor.dtype) for tensor in inputs[0]]
        ctx.floating = [y.is_floating_point() for y in output]

    def backward(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
        zero = _refuse_gradient(list(itertools.compress(gradients, ctx.floating)), definition.name)
        forms = zip(ctx.forms, ctx.needs_input_grad[0], strict=True)
        return [
            zero.to(dtype).expand(shape) if need else None for (shape, dtype), need in forms
        ], None

    forward.register_autograd(backward, setup_context=set_up)


def register(definition: Definition, forward: Any, pullback: Any) -> None:
    """Give autograd the formulas of an op's two operators."""

    def set_up(ctx: Any, inputs: tuple[list[Any], str], output: list[Any]) -> None:
        tensors, text = inputs
        ctx.step = Step(definition, forward, pullback, text)
        ctx.save_for_backward(*ctx.step.remember(ctx, tensors, output))

    def backward(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
        return ctx.step.backward(ctx, ctx.needs_input_grad[0], gradients), None

    def set_up_pullback(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
        gradients, tensors, text, wrt = inputs
        ctx.step = PullbackStep(Step(definition, forward, pullback, text), wrt, len(gradients))
        ctx.save_for_backward(*tensors)

    def backward_twice(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
        found, count = ctx.step.backward(ctx, (), gradients), ctx.step.count
        return found[:count], found[count:], None, None

    forward.register_autograd(backward, setup_context=set_up)
    pullback.register_autograd(backward_twice, setup_context=set_up_pullback)
