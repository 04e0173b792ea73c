"""Features through torch's FFT, for every option and on any device. It is differentiable."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from featkit._features import dither
from featkit._features.gpu.ragged import Ragged
from featkit._features.plan import EPSILON, Plan

_BLOCK_SAMPLES = 2**23  # in the frames that are worked on at once; each takes about 50 bytes


def _total(values: Tensor) -> Tensor:
    """The sum over the last axis, by halves.

    torch's own sums and matrix products choose their order by the size of the batch, which would
    show in the last bits, and a product may run in TF32, which is too coarse for quiet bins.
    """
    width = 1 << (values.shape[-1] - 1).bit_length()
    values = pad(values, (0, width - values.shape[-1]))
    while width := width // 2:
        values = values[..., :width] + values[..., width:]
    return values[..., 0]


class TorchEngine:
    name = "torch"

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        taps = max(1, *(len(filter.weights) for filter in plan.filters))
        bins = np.zeros((len(plan.filters), taps), np.int64)
        weights = np.zeros(bins.shape, np.float32)
        for row, (first, own) in enumerate(plan.filters):
            bins[row, : len(own)] = first + np.arange(len(own))
            weights[row, : len(own)] = own
        self._bins, self._weights, self._window, self._steps = (
            torch.from_numpy(table).to(device)
            for table in (bins, weights, plan.window.astype(np.float32), np.arange(plan.length))
        )
        self._dct = None
        if plan.dct is not None:
            self._dct = torch.from_numpy(plan.dct.T.astype(np.float32)).to(device)

    def __call__(self, batch: Ragged) -> Tensor:
        step = max(1, _BLOCK_SAMPLES // self._plan.fft_length)
        starts = range(0, len(batch.owners), step)
        blocks = [self._features(self._frames(batch, start, start + step)) for start in starts]
        return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

    def _frames(self, batch: Ragged, first_row: int, stop_row: int) -> Tensor:
        plan, owners = self._plan, batch.owners[first_row:stop_row]
        origin, count, row_origin, seed = batch.pieces[owners].T[..., None].unbind()
        rows = torch.arange(first_row, first_row + len(owners), device=owners.device)
        number = rows[:, None] - row_origin
        index = plan.first_sample + number * plan.shift + self._steps
        if plan.options.snip_edges:
            index = torch.minimum(index, count - 1)  # Only the rows that pad a batch go beyond.
        else:
            index = index % (2 * count)
            index = torch.minimum(index, 2 * count - 1 - index)
        frames = batch.samples[origin + index].float() * batch.scale(plan)
        if plan.options.dither:
            frames = frames + plan.options.dither * self._noise(seed, number)
        return frames

    def _noise(self, seed: Tensor, number: Tensor) -> Tensor:
        state = dither.frame_state(seed.int(), (seed >> 32).int(), number.int())
        radius, angle, sign = dither.draw(state, self._steps[: (self._plan.length + 1) // 2].int())
        radius = torch.sqrt(-2 * torch.log((radius.float() + 0.5) * dither.RADIUS_STEP))
        radius = torch.where(sign < 0, -radius, radius)
        angle = (angle.float() - 1023.5) * dither.ANGLE_STEP
        pairs = torch.stack([radius * torch.cos(angle), radius * torch.sin(angle)], dim=-1)
        return pairs.flatten(1)[:, : self._plan.length]

    def _features(self, frames: Tensor) -> Tensor:
        plan, options = self._plan, self._plan.options
        if options.remove_dc_offset:
            # A tensor as divisor: a number would become a reciprocal, and leave a constant signal
            # a rounding error above Kaldi's floor.
            frames = frames - (_total(frames) / frames.new_full((1,), plan.length))[:, None]
        previous = torch.cat([frames[:, :1], frames[:, :-1]], dim=1)
        # Neighbours cancel before they are rounded, which keeps the lowest bins exact.
        emphasised = (frames - previous) + (1 - options.preemphasis_coefficient) * previous
        windowed = emphasised * self._window
        spectrum = torch.fft.rfft(windowed, n=plan.fft_length)
        power = spectrum.real.square() + spectrum.imag.square()
        if not options.use_power:
            power = power.clamp(min=1e-37).sqrt()  # At zero the gradient would be infinite.
        mel = _total(power[:, self._bins] * self._weights)
        if options.use_log_fbank:
            mel = mel.clamp(min=EPSILON).log()
        column = None
        if self._dct is not None:
            cepstra = mel[:, :1] * self._dct[0]
            for row in range(1, len(self._dct)):  # Not a matrix product, for _total's reasons.
                cepstra = cepstra + mel[:, row : row + 1] * self._dct[row]
            column, mel = cepstra[:, :1], cepstra[:, 1:]
        if options.use_energy:
            energy = _total((frames if options.raw_energy else windowed).square())
            column = energy.clamp(min=plan.energy_floor).log()[:, None]
        if column is None:
            return mel
        return torch.cat([mel, column] if options.htk_compat else [column, mel], dim=1)
