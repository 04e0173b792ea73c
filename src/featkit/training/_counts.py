"""The lengths of a million records, from a function that takes one."""

from collections.abc import Callable

import numpy as np

from featkit.training._selection import Numbers


def each_count(count: Callable[[int], int], lengths: Numbers) -> Numbers:
    """`count` never falls as its argument rises, so it is called only to find where it steps."""
    if not len(lengths):
        return lengths
    values = np.sort(lengths)
    values = values[np.flatnonzero(np.diff(values, prepend=values[0] - 1))]
    edges, levels = [0], [count(int(values[0]))]
    spans = [(0, len(values) - 1, count(int(values[-1])))]
    while spans:
        low, high, level = spans.pop()
        if level != levels[-1] and high - low == 1:
            edges.append(high)
            levels.append(level)
        elif level != levels[-1]:
            middle = (low + high) // 2
            spans += (middle, high, level), (low, middle, count(int(values[middle])))
    return np.array(levels, np.int64)[np.searchsorted(values[edges], lengths, "right") - 1]
