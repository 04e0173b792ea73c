"""Features of audio that is still arriving."""

from typing import Any

import numpy as np

from featkit._engines.cpu import backend as cpu
from featkit._errors import UsageError
from featkit._frontend import arrays
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.plan import FeatureMatrix
from featkit._frontend.steps.base import StreamStage
from featkit._frontend.steps.transforms import as_float_samples
from featkit._options.declare import as_flag


class FeatureStream:
    """For one utterance, and one thread at a time. It keeps about a second of audio."""

    def __init__(self, pipeline: Pipeline, key: str, plausible_peak: float) -> None:
        plan, steps = pipeline.plan, pipeline.before + pipeline.after
        names = [as_flag(step.needs_whole) for step in steps if step.needs_whole]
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
        self._flows: list[StreamStage] = [*before, cpu.FrameFlow(key, plan), *after]

    def accept(self, samples: Any) -> FeatureMatrix:
        """The frames that these further samples complete, as (frames, columns): perhaps none."""
        if (samples := arrays.as_array(samples)).ndim != 1:
            samples = arrays.as_batch(samples, None)[0]
        samples = arrays.checked_samples(samples, self._peak)
        if self._pipeline.longest is not None:
            arrays.check_window(self._count + len(samples), self._pipeline)
        self._count += len(samples)
        return self._push(as_float_samples(samples), False)

    def finish(self) -> FeatureMatrix:
        """The frames that were waiting for the end. The stream takes nothing after this."""
        rows, self._flows = self._push(np.empty(0, np.float32), True), []
        return rows

    def _push(self, rows: FeatureMatrix, is_last: bool) -> FeatureMatrix:
        if not self._flows:
            raise UsageError("this stream is finished", "Start another for the next utterance.")
        for flow in self._flows:
            rows = flow.push(rows, is_last)
        return rows
