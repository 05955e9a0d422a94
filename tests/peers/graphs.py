"""Seeded tensors, and functions as PyTorch's graphs."""

import io

import torch


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def exported(function, inputs, dimensions=None):
    """Export a function, and return it as it is once it has been saved and loaded."""
    shapes, saved = dimensions and (tuple(dimensions),), io.BytesIO()
    program = torch.export.export(Calling(function), tuple(inputs), dynamic_shapes=shapes)
    torch.export.save(program, saved)
    return torch.export.load(io.BytesIO(saved.getvalue())).module()
