"""What a survey has seen. It collects every problem, where a job would stop at the first few."""

from array import array
from collections import Counter
from typing import Any

import numpy as np

from featkit._commands.ledger import Progress
from featkit._errors import DataError
from featkit._streams.lines import Problems

_HISTOGRAM_BINS = 10


class Findings(Problems):
    def __init__(self, progress: Progress | None) -> None:
        super().__init__()
        self.problems: list[dict[str, str]] = []
        self.frames: dict[str, int] = {}  # of the feature matrices
        self._seen: set[str] = set()
        self._seconds = array("d")
        self._progress, self._done = progress, 0

    def add(self, message: str, hint: str = "", key: str = "") -> None:
        if message not in self._seen:  # A data directory's lists are read twice.
            self._seen.add(message)
            self.problems.append({"key": key, "problem": message})

    def refuse_any(self, last_hint: str = "") -> None:
        pass

    def note(self, key: str, error: DataError) -> None:
        self.add(error.message, key=key)

    def step(self, total: int | None) -> None:
        self._done += 1
        if self._progress:
            self._progress(self._done, total)

    def measure(self, seconds: float) -> None:
        self._seconds.append(seconds)

    def lengths(self) -> dict[str, Any]:
        seconds = np.array(self._seconds)
        report = {"utterances": len(seconds), "hours": seconds.sum().item() / 3600}
        if not len(seconds):
            return report | {"seconds": None, "histogram": []}
        least, most = seconds.min().item(), seconds.max().item()
        counts, edges = np.histogram(seconds, min(_HISTOGRAM_BINS, len(np.unique(seconds))))
        edges = edges.clip(least, most).tolist()
        return report | {
            "seconds": {"min": least, "median": np.median(seconds).item(), "max": most},
            "histogram": [
                {"from": edges[i], "to": edges[i + 1], "count": count}
                for i, count in enumerate(counts.tolist())
            ],
        }


class Values:
    """The range, mean and deviation of the finite values in many arrays."""

    def __init__(self) -> None:
        self._count, self._sum, self._squares = 0, 0.0, 0.0
        self._least, self._most = np.inf, -np.inf

    def add(self, values: np.ndarray[Any, Any]) -> int:
        """Returns how many are NaN or infinite."""
        flat, unfit = values.reshape(-1), 0
        for start in range(0, len(flat), 2**18):
            block = flat[start : start + 2**18]
            block = (abs(block) if block.dtype.kind == "c" else block).astype(np.float64)
            if not (finite := np.isfinite(block)).all():
                block, unfit = block[finite], unfit + int((~finite).sum())
            self._count += len(block)
            with np.errstate(over="ignore", invalid="ignore"):
                self._sum += float(block.sum())
                self._squares += float(np.einsum("i,i", block, block))
            self._least, self._most = block.min(initial=self._least), block.max(initial=self._most)
        return unfit

    def report(self) -> dict[str, float] | None:
        if not self._count or not np.isfinite(self._squares):
            return None
        mean = self._sum / self._count
        deviation = max(0, self._squares / self._count - mean**2) ** 0.5
        return {"min": float(self._least), "max": float(self._most), "mean": mean, "std": deviation}


def by_frequency(counts: Counter[Any]) -> dict[str, int]:
    return {str(value): count for value, count in counts.most_common()}
