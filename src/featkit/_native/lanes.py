"""Moving data between rows in memory and the lanes of vectors."""

from collections.abc import Sequence

from featkit._native.target import QUAD
from featkit._native.values import Pointer, Value, vector


def _transpose_quads(rows: Sequence[Value], lanes: int) -> list[Value]:
    """Transpose the 4-by-4 block in each 128 bits of four vectors: the cheap kind of shuffle."""

    def mix(left: Value, right: Value, order: Sequence[int]) -> Value:
        picks = [i if i < QUAD else lanes + i - QUAD for i in order]
        return left.pick([quad + i for quad in range(0, lanes, QUAD) for i in picks], right)

    halves = [
        [mix(rows[row], rows[row + 1], order) for row in (0, 2)]
        for order in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [
        mix(top, bottom, order) for top, bottom in halves for order in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def gather(sources: Sequence[Pointer]) -> list[Value]:
    """Four vectors: lane l of vector i is `sources[l][i]`."""
    rows = []
    for row in range(QUAD):
        parts = [source.view(vector(source.element, QUAD))[0] for source in sources[row::QUAD]]
        width = QUAD
        while len(parts) > 1:
            width *= 2
            parts = [a.pick(range(width), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        rows.append(parts[0])
    return _transpose_quads(rows, len(sources))


def scatter(values: Sequence[Value], targets: Sequence[Pointer]) -> None:
    """The reverse of `gather`, for up to four vectors."""
    count = len(values)
    rows = _transpose_quads([*values, *[values[0]] * (QUAD - count)], len(targets))
    for lane, target in enumerate(targets):
        first = lane - lane % QUAD
        own = rows[lane % QUAD].pick(range(first, first + count))
        target.view(vector(target.element, count))[0] = own
