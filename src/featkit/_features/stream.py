"""Features of audio that is still arriving."""

from typing import Any

import numpy as np

from featkit._errors import UsageError
from featkit._features import arguments
from featkit._features.cpu import backend as cpu
from featkit._features.pipeline import Pipeline
from featkit._features.plan import Matrix
from featkit._features.steps import Flow
from featkit._features.transforms import as_floats
from featkit._options.declare import flag


class Stream:
    """For one utterance, and one thread at a time. It keeps about a second of audio."""

    def __init__(self, pipeline: Pipeline, key: str, plausible_peak: float) -> None:
        plan, steps = pipeline.plan, pipeline.before + pipeline.after
        names = [flag(step.needs_whole) for step in steps if step.needs_whole]
        names += ["--with-pitch"] * plan.options.with_pitch
        if names := names + [link.name for link in pipeline.links if link.step.needs_whole]:
            raise UsageError(
                f"this front end cannot stream: {' and '.join(names)} needs the whole utterance",
                "Call it on each utterance. Turning that step off would change the values.",
            )
        self._pipeline, self._peak, self._count = pipeline, plausible_peak, 0
        then = [link.step.of(key, np.empty((0, 0))) for link in pipeline.links]
        before, after = (
            [x.flow() for x in own] for own in (pipeline.before, pipeline.after + then)
        )
        self._flows: list[Flow] = [*before, cpu.FrameFlow(key, plan), *after]

    def accept(self, samples: Any) -> Matrix:
        """The frames that these further samples complete, as (frames, columns): perhaps none."""
        if (samples := arguments.as_array(samples)).ndim != 1:
            samples = arguments.as_batch(samples, None)[0]
        samples = arguments.checked_samples(samples, self._peak)
        if self._pipeline.longest is not None:
            arguments.check_window(self._count + len(samples), self._pipeline)
        self._count += len(samples)
        return self._push(as_floats(samples), False)

    def finish(self) -> Matrix:
        """The frames that were waiting for the end. The stream takes nothing after this."""
        rows, self._flows = self._push(np.empty(0, np.float32), True), []
        return rows

    def _push(self, rows: Matrix, is_last: bool) -> Matrix:
        if not self._flows:
            raise UsageError("this stream is finished", "Start another for the next utterance.")
        for flow in self._flows:
            rows = flow.push(rows, is_last)
        return rows
