"""PLP, the spectrogram and the steps in torch, beside the CPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import featkit
from tests.frontend.steps.test_steps import STREAMING, two_columns
from tests.support.backends import device, where
from tests.support.files import table_of
from tests.support.tolerance import assert_cepstra_close, assert_close


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_job_gives_the_cpus_plp_and_spectrogram(clips, backend):
    def made(kind, place, **options):
        featkit.extract_features("clips/spk1-utt1.wav", "x.ark", features=kind, **place, **options)
        return table_of("x.ark")["spk1-utt1"]

    places = where(backend), where("cpu")
    assert_cepstra_close(*(made("plp", x, with_pitch=True, htk_compat=True) for x in places))
    mine, theirs = (made("spectrogram", x) for x in places)
    np.testing.assert_allclose(mine[:, 0], theirs[:, 0], atol=2e-3)
    assert_close(mine[:, 1:], theirs[:, 1:])
    mine, theirs = (made("spectrogram", x, return_raw_fft=True) for x in places)
    assert (abs(mine - theirs) <= 1e-4 * abs(theirs).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("step", STREAMING)
def test_a_module_takes_each_clip_of_a_batch_through_a_step(voice, step):
    front, lengths = two_columns(step), [9000, 16000, 700]
    batch = torch.tensor(voice[None, 4000:20000] / 32768, dtype=torch.float32).repeat(3, 1)
    batch = batch.to(device()).requires_grad_(device() == "cpu")  # Or the CPU kernel takes it.
    features, frames = front.module().to(device())(batch, torch.tensor(lengths))
    for own, count, length in zip(features.detach().cpu(), frames.tolist(), lengths, strict=True):
        expected = front(voice[4000 : 4000 + length])
        np.testing.assert_allclose(own[:count], expected, atol=0.02)
        assert not own[count:].any()


class Devices(TorchDispatchMode):
    """Those of all tensors that are made."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        if torch.is_tensor(result) and result.dim():
            self.seen.add(result.device.type)
        return result


@pytest.mark.parametrize("step", STREAMING)
def test_no_step_makes_a_tensor_on_the_host(step):
    """Its upload would wait for the card."""
    module, samples = two_columns(step).module(), torch.empty(2, 9000, device="meta")
    module(samples)
    with Devices() as devices:
        module(samples, torch.empty(2, dtype=torch.int64, device="meta"))
    assert devices.seen == {"meta"}


@pytest.mark.parametrize("kind", ["plp", "spectrogram"])
def test_a_module_gives_the_cpus_plp_and_spectrogram(voice, kind):
    front = featkit.FrontEnd(features=kind)
    samples = torch.tensor(voice / 32768, dtype=torch.float32, device=device())
    ours = front.module()(samples.requires_grad_(device() == "cpu")).detach().cpu().numpy()
    (assert_cepstra_close if kind == "plp" else assert_close)(ours, front(voice))


@pytest.mark.slow
def test_plp_with_steps_is_exported_for_any_length(voice):
    front = featkit.FrontEnd(features="plp", then=["add-deltas", *STREAMING[3:5]])
    samples = torch.tensor(voice[None] / 32768, dtype=torch.float32, device=device())
    module, shapes = front.module().to(device()), ({1: torch.export.Dim.AUTO},)
    graph = torch.export.export(module, (samples[:, :8000],), dynamic_shapes=shapes)
    np.testing.assert_allclose(graph.module()(samples)[0].cpu(), front(voice), atol=0.02)


@pytest.mark.parametrize(
    "options", [{"with_pitch": True}, {"then": "select-voiced-frames", "use_energy": True}]
)
def test_a_module_refuses_what_no_graph_can_hold(options):
    with pytest.raises(featkit.UsageError, match="graph"):
        featkit.FrontEnd(**options).module()
