"""A front end as a torch module."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from featkit._engines.dither import utterance_seed
from featkit._engines.torch_engine import TorchEngine
from featkit._engines.under_torch import is_traced
from featkit._errors import UsageError
from featkit._frontend import arrays, functions
from featkit._frontend.tensors import TensorSteps

if TYPE_CHECKING:
    from featkit._frontend.front_end import FrontEnd


class FrontEndModule(torch.nn.Module):
    """Called directly, it takes the tuned kernels. In a graph it is plain torch operations."""

    def __init__(self, front: "FrontEnd", sample_rate: int | None) -> None:
        super().__init__()
        self._made_of, self._peak, cpu = (front, sample_rate), front._peak, torch.device("cpu")
        self._pipeline = pipeline = front._pipeline(sample_rate)
        self._steps, self._engine = TensorSteps(pipeline, cpu), TorchEngine(pipeline.plan, cpu)
        self.tables = torch.nn.ModuleList([self._steps.tables, self._engine.tables])
        self._seed = utterance_seed(pipeline.options.seed, "")
        self.frame_shift = pipeline.frame_seconds  # lhotse asks its modules for it.

    def __getstate__(self) -> dict[str, Any]:
        """Its front end, and a tensor that `map_location` can move."""
        return {"made_of": self._made_of, "place": self._engine.tables["steps"].new_empty(0)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FrontEndModule.__init__(self, *state["made_of"])
        self.to(state["place"].device)

    def extra_repr(self) -> str:
        return repr(self._made_of[0])

    def forward(
        self, samples: Tensor, lengths: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """From (samples,) or (clips, samples). With `lengths`, also the frames of each clip."""
        batch = samples[None] if samples.dim() == 1 else samples
        if batch.dim() != 2:
            raise arrays.not_a_batch(tuple(samples.shape), lengths)
        if torch.compiler.is_compiling() or is_traced():
            features, frames = self._in_graph(batch, lengths)
        else:
            self._check_rates(getattr(samples, "featkit_sample_rates", ()))
            counts = [batch.shape[1]] * len(batch) if lengths is None else lengths
            keys = [""] * len(batch)
            features, frames = functions.features_of(
                batch, counts, self._pipeline, keys, self._peak
            )
        if lengths is None:
            return features[0] if samples.dim() == 1 else features
        return features, frames

    def _check_rates(self, rates: tuple[int, ...]) -> None:
        """The samples of a dataset's batch come with their rates."""
        own = self._pipeline.input_rate
        for rate in set(rates) - {own}:
            raise UsageError(
                f"this batch has samples at {rate} Hz, and the module is for {own} Hz",
                f"Make the dataset and the module from one front end with sample_frequency={rate}.",
            )

    def _in_graph(self, batch: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        if batch.dtype != torch.int16 and not batch.is_floating_point():
            raise arrays.unknown_scale(batch.dtype)
        seeds = torch.full((batch.shape[0],), self._seed, device=batch.device)
        return self._steps(batch, lengths, seeds, self._engine.of_padded)
