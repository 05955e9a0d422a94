"""A peer's function as `run(dy, *arrays)`, which returns its result and each array's gradient."""

import torch

from .legacy import chainer


def by_torch(function, *arguments, **options):
    def run(dy, *arrays):
        leaves = [torch.from_numpy(array).requires_grad_() for array in arrays]
        y = function(*leaves, *arguments, **options)
        y.backward(torch.from_numpy(dy))
        return y.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)

    return run


def by_chainer(function, *arguments, **options):
    def run(dy, *arrays):
        leaves = [chainer.Variable(array) for array in arrays]
        y = function(*leaves, *arguments, **options)
        y.grad = dy
        y.backward()
        return y.array, *(leaf.grad for leaf in leaves)

    return run
