"""The reference for the intersection over the union of boxes, in float64."""

import cmath
import math

import numpy as np

from ...core.arrays import Array

COLUMNS = {"xyxy": (4, 6), "xywh": (4,), "cxcywh": (4,), "cxcywhr": (5,)}
"""How many columns each format's boxes may have."""


def as_geometry(boxes: Array, box_format: str) -> Array:
    """Return boxes as float64: upright ones by their two corners, and rotated ones as they are."""
    boxes = boxes.astype(np.float64)
    if boxes.ndim == 1:  # An empty list.
        return boxes.reshape(0, COLUMNS[box_format][0])
    point, sides = boxes[:, :2], boxes[:, 2:]
    if box_format == "xywh":
        return np.hstack([point, point + sides])
    if box_format == "cxcywh":
        return np.hstack([point - sides / 2, point + sides / 2])
    return boxes


def ious(box: Array, others: Array) -> Array:
    """Return the IoU of one box with each of the others, all as `as_geometry` gives them."""
    shared, size, sizes = (_rotated if len(box) == 5 else _upright)(box, others)
    ratios = shared / (sizes + size - shared)
    return np.where(ratios > 0, ratios, 0)


def _upright(box: Array, others: Array) -> tuple[Array, Array, Array]:
    """Return the sizes of the intersections, of the box, and of the others."""
    axes = len(box) // 2
    low, high, lows, highs = box[:axes], box[axes:], others[:, :axes], others[:, axes:]
    sides = np.maximum(np.minimum(highs, high) - np.maximum(lows, low), 0)
    return sides.prod(axis=1), (high - low).prod(), (highs - lows).prod(axis=1)


def _rotated(box: Array, others: Array) -> tuple[Array, Array, Array]:
    """Do likewise by clipping polygons, whose points are complex numbers from the box's centre."""
    area, areas = np.maximum(box[2:4], 0).prod(), np.maximum(others[:, 2:4], 0).prod(axis=1)
    centres = (others[:, 0] - box[0]) + 1j * (others[:, 1] - box[1])
    reaches = np.hypot(others[:, 2], others[:, 3]) + math.hypot(box[2], box[3])
    shared, window = np.zeros(len(others)), _polygon(0, *box[2:].tolist())
    for near in np.flatnonzero((abs(centres) < reaches) & (areas > 0) & (area > 0)):
        polygon = _polygon(complex(centres[near]), *others[near, 2:].tolist())
        for start, end in _edges(window):
            polygon = _clipped(polygon, start, end)
        shared[near] = sum(_cross(p - polygon[0], q - polygon[0]) for p, q in _edges(polygon)) / 2
    return np.minimum(shared, np.minimum(areas, area)), area, areas


def _polygon(centre: complex, width: float, height: float, degrees: float) -> list[complex]:
    """List the corners. As y points down, an anticlockwise turn is by minus the angle."""
    rest = math.remainder(degrees, 90)
    quarters = round((math.remainder(degrees, 360) - rest) / 90)
    turn = (1, -1j, -1, 1j)[quarters % 4] * cmath.rect(1, -math.radians(rest))
    signs = ((-1, -1), (1, -1), (1, 1), (-1, 1))
    return [centre + turn * complex(u * width / 2, v * height / 2) for u, v in signs]


def _edges(polygon: list[complex]) -> list[tuple[complex, complex]]:
    return list(zip(polygon, polygon[1:] + polygon[:1], strict=True))


def _cross(a: complex, b: complex) -> float:
    return a.real * b.imag - a.imag * b.real


def _clipped(polygon: list[complex], start: complex, end: complex) -> list[complex]:
    """Return the part of a polygon on the inner side of a line, as Sutherland and Hodgman do."""
    part = []
    for p, q in _edges(polygon):
        here, there = _cross(end - start, p - start), _cross(end - start, q - start)
        if here > 0:
            part.append(p)
        if (here > 0) != (there > 0):
            part.append(p + (q - p) * (here / (here - there)))
    return part
