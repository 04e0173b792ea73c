"""Features of audio that is still arriving: what `FrontEnd.stream` returns.

Each stage of the pipeline has a form for streams. It keeps only the input that it still needs, and
gives out rows as soon as no later input can change them. So the frames are those of one call on
the whole utterance, however the audio is cut.
"""

import numpy as np
from numpy.typing import ArrayLike

from featkit._engines.cpu import backend as cpu
from featkit._engines.plan import FeatureMatrix
from featkit._errors import UsageError
from featkit._frontend.arrays import as_array, as_batch, check_fits_window, checked_samples
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.steps.base import StreamStage
from featkit._frontend.steps.transforms import as_float_samples
from featkit._options.declare import as_flag
from featkit._rows import Array


class FeatureStream:
    """For one utterance, and one thread at a time. It keeps about a second of audio."""

    __module__ = "featkit"

    def __init__(self, pipeline: Pipeline, key: str, peak_limit: float) -> None:
        _check_can_stream(pipeline)
        self._pipeline = pipeline
        self._peak_limit = peak_limit
        self._samples_so_far = 0
        no_features = np.empty((0, 0))  # Only steps that cannot stream would look at them.
        then_steps = [parsed.step.for_utterance(key, no_features) for parsed in pipeline.then_steps]
        self._stages: list[StreamStage] = [
            *(step.flow() for step in pipeline.sample_steps),
            cpu.FrameFlow(key, pipeline.plan),
            *(step.flow() for step in pipeline.frame_steps + then_steps),
        ]

    def accept(self, samples: ArrayLike) -> FeatureMatrix:
        """The frames that these further samples complete, as (frames, columns): perhaps none."""
        array = as_array(samples)
        if array.ndim != 1:
            array = as_batch(array, None)[0]
        array = checked_samples(array, self._peak_limit)
        if self._pipeline.max_samples is not None:
            check_fits_window(self._samples_so_far + len(array), self._pipeline)
        self._samples_so_far += len(array)
        return self._push(as_float_samples(array), is_last=False)

    def finish(self) -> FeatureMatrix:
        """The frames that were waiting for the end. The stream takes nothing after this."""
        frames = self._push(np.empty(0, np.float32), is_last=True)
        self._stages = []
        return frames

    def _push(self, rows: Array, *, is_last: bool) -> FeatureMatrix:
        if not self._stages:
            raise UsageError("this stream is finished", "Start another for the next utterance.")
        for stage in self._stages:
            rows = stage.push(rows, is_last)
        return rows


def _check_can_stream(pipeline: Pipeline) -> None:
    """Refuse a front end with any step that must see the whole utterance, and name those steps."""
    options = pipeline.plan.options  # Pitch has no plan, and is refused here.
    steps = pipeline.sample_steps + pipeline.frame_steps
    names = [as_flag(step.non_streaming_option) for step in steps if step.non_streaming_option]
    if options.with_pitch:
        names.append("--with-pitch")
    names += [parsed.name for parsed in pipeline.then_steps if parsed.step.non_streaming_option]
    if names:
        raise UsageError(
            f"this front end cannot stream: {' and '.join(names)} needs the whole utterance",
            "Call it on each utterance. Turning that step off would change the values.",
        )
