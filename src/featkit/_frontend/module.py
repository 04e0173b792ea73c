"""A front end as a torch module: what `FrontEnd.module` returns."""

from typing import Any, Protocol

import torch
from torch import Tensor

from featkit._engines.dither import utterance_seed
from featkit._engines.torch_engine import TorchEngine
from featkit._engines.under_torch import is_traced
from featkit._errors import UsageError
from featkit._frontend.arrays import features_of_samples, not_a_batch_error, unknown_scale_error
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.tensors import TensorSteps


class _ModuleMaker(Protocol):
    """The `FrontEnd` that a module came from."""

    def module(self, sample_rate: int | None = None) -> torch.nn.Module: ...


class FrontEndModule(torch.nn.Module):
    """Computes a front end's features inside a model.

    Called directly, it runs the tuned kernels. While torch compiles, exports or traces it, it runs
    plain torch operations, which are all that a graph can hold.
    """

    __module__ = "featkit"  # Pickles name this.

    def __init__(
        self, front: _ModuleMaker, sample_rate: int | None, pipeline: Pipeline, peak_limit: float
    ) -> None:
        super().__init__()
        self._front = front
        self._sample_rate = sample_rate
        self._pipeline = pipeline
        self._peak_limit = peak_limit
        self._seed = utterance_seed(pipeline.options.seed, "")  # All clips get the same dither.
        cpu = torch.device("cpu")
        self._steps = TensorSteps(pipeline, cpu)
        self._engine = TorchEngine(pipeline.plan, cpu)
        # As submodules, the window, filters and other constants follow the model to its device.
        self.tables = torch.nn.ModuleList([self._steps.tables, self._engine.tables])
        self.frame_shift = pipeline.frame_seconds  # lhotse asks its modules for this.

    def forward(
        self, samples: Tensor, lengths: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Features of (samples,) or (clips, samples). With `lengths`, also each clip's frames."""
        batch = samples[None] if samples.dim() == 1 else samples
        if batch.dim() != 2:
            raise not_a_batch_error(tuple(samples.shape), lengths)
        if torch.compiler.is_compiling() or is_traced():
            features, frames = self._with_torch_operations(batch, lengths)
        else:
            self._check_rates(samples)
            features, frames = self._with_kernels(batch, lengths)
        if lengths is not None:
            return features, frames
        return features[0] if samples.dim() == 1 else features

    def _with_kernels(self, batch: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        clips, width = batch.shape
        counts = [width] * clips if lengths is None else lengths
        keys = [""] * clips
        features, frames = features_of_samples(
            batch, counts, self._pipeline, keys, self._peak_limit
        )
        return features, frames

    def _with_torch_operations(
        self, batch: Tensor, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if batch.dtype != torch.int16 and not batch.is_floating_point():
            raise unknown_scale_error(batch.dtype)
        seeds = torch.full((batch.shape[0],), self._seed, device=batch.device)
        return self._steps(batch, lengths, seeds, self._engine.of_padded)

    def _check_rates(self, samples: Tensor) -> None:
        """Refuse a batch from a featkit dataset, which notes its rates, if it has another rate."""
        expected = self._pipeline.input_rate
        for rate in getattr(samples, "featkit_sample_rates", ()):
            if rate != expected:
                raise UsageError(
                    f"this batch has samples at {rate} Hz, and the module is for {expected} Hz",
                    "Make the dataset and the module from one front end with "
                    f"sample_frequency={rate}.",
                )

    def extra_repr(self) -> str:
        return repr(self._front)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds only the front end, and an empty tensor that `map_location` can move."""
        place = self._engine.tables["steps"].new_empty(0)
        return {"made_of": (self._front, self._sample_rate), "place": place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        front, sample_rate = state["made_of"]
        vars(self).update(vars(front.module(sample_rate)))
        self.to(state["place"].device)
