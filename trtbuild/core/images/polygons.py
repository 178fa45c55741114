"""Overlap of convex polygons. OpenCV's `intersectConvexConvex` can miss where two edges nearly coincide."""

from collections.abc import Iterator, Sequence

Point = Sequence[float]
Polygon = Sequence[Point]


def convex_overlap(found: Polygon, truth: Polygon, *, crowd: bool = False) -> float:
    """Intersection over union, or over `found` alone where `truth` is a crowd."""
    found_area, truth_area = abs(_signed_area(found)), abs(_signed_area(truth))
    if not found_area or not truth_area:
        return 0
    shared = abs(_signed_area(clipped(found, truth)))
    return shared / (found_area if crowd else found_area + truth_area - shared)


def clipped(polygon: Polygon, to: Polygon) -> Polygon:
    for start, end in _edges(to if _signed_area(to) > 0 else to[::-1]):
        polygon = list(_left_of(start, end, polygon))
    return polygon


def _edges(polygon: Polygon) -> Iterator[tuple[Point, Point]]:
    return zip(polygon, [*polygon[1:], *polygon[:1]], strict=True)


def _signed_area(polygon: Polygon) -> float:
    return sum(a[0] * b[1] - b[0] * a[1] for a, b in _edges(polygon)) / 2


def _left_of(start: Point, end: Point, polygon: Polygon) -> Iterator[Point]:
    """The corners of the part of `polygon` on one side of a line."""
    across, down = end[0] - start[0], end[1] - start[1]
    for a, b in _edges(polygon):
        side_a, side_b = (across * (y - start[1]) - down * (x - start[0]) for x, y in (a, b))
        if side_a >= 0:
            yield a
        if (side_a >= 0) != (side_b >= 0):
            share = side_a / (side_a - side_b)
            yield a[0] + share * (b[0] - a[0]), a[1] + share * (b[1] - a[1])
