"""`FrontEnd.module()`, called directly and in graphs."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import featkit
from featkit._frontend.presets import MODEL_PRESETS
from tests.support.backends import device
from tests.support.definitions import assert_as_good

pytestmark = pytest.mark.filterwarnings("ignore:.*cover no FFT bin", "ignore::DeprecationWarning")
FRONT_ENDS = {
    **{name: {"preset": name} for name in MODEL_PRESETS},
    "whisper": {"preset": "whisper", "pad_to": 2},
    "unpadded": {"preset": "whisper", "pad_to": 0},
    "kaldi": {"preset": "kaldi", "dither": 0, "snip_edges": False},
    "dither": {"dither": 1},
    "mfcc": {"features": "mfcc"},
}
QUICK = ("whisper", "parakeet", "funasr")
each_front_end = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in FRONT_ENDS]
)


def batch_of(voice, *lengths):
    """What pads it is not silent."""
    rows = [
        np.resize(voice[1000 * row :], max(lengths)) / np.float32(32768)
        for row in range(len(lengths))
    ]
    return torch.tensor(np.stack(rows), device=device()), torch.tensor(lengths, device=device())


def check(run, front, voice, *batches, rate=None):
    for lengths in batches:
        samples, counts = batch_of(voice, *lengths)
        features, frames = run(samples, counts)
        for row, count in enumerate(frames.tolist()):
            theirs = front(samples[row, : lengths[row]].cpu().numpy(), rate)
            assert_as_good(features[row, :count].detach().cpu(), theirs, largest=0.1)
            assert not features[row, count:].any()


def exported(module, voice, most=32000):
    clips, count = Dim("clips"), Dim("count", min=3000, max=most)
    free = {"samples": {0: clips, 1: count}, "lengths": {0: clips}}
    return torch.export.export(module, batch_of(voice, 8000, 5000), dynamic_shapes=free)


@each_front_end
def test_an_exported_module_takes_any_length_and_batch(voice, name):
    front = featkit.FrontEnd(**FRONT_ENDS[name])
    torch.export.save(exported(front.module().to(device()), voice), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    check(
        loaded,
        front,
        voice,
        (8000, 5000),
        (12345, 2100, 7777),
        (3001, 3000),
        (32000, 8161),
        (4000,),
    )


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("clips", [1, 2])
def test_an_export_with_a_fixed_batch_takes_any_length(voice, clips, strict):
    module = featkit.FrontEnd("whisper", pad_to=0).module().to(device())
    example, other = (batch_of(voice, *[count] * clips)[0] for count in (8000, 12345))
    free = ({1: Dim("count", min=800, max=480_000)},)
    graph = torch.export.export(module, (example,), dynamic_shapes=free, strict=strict).module()
    assert_as_good(graph(other).cpu(), module(other).cpu().numpy())


@pytest.mark.slow
@each_front_end
def test_a_compiled_module_needs_one_graph_for_any_length(voice, name):
    def counting(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    front, graphs = featkit.FrontEnd(**FRONT_ENDS[name]), []
    module = front.module().to(device())
    compiled = torch.compile(module, dynamic=True, fullgraph=True, backend=counting)
    check(compiled, front, voice, (8000, 5000, 4000), (12345, 2100, 7777), (3001, 3000, 2999))
    assert len(graphs) == 1


@pytest.mark.slow
def test_inductor_compiles_it(voice):
    front = featkit.FrontEnd("whisper", pad_to=0)
    compiled = torch.compile(front.module().to(device()), dynamic=True, fullgraph=True)
    check(compiled, front, voice, (8000, 5000), (12345, 2100))


def test_a_graph_resamples_with_kaldis_resampler_and_refuses_soxr(voice):
    with pytest.raises(featkit.UsageError, match="soxr cannot"):
        featkit.FrontEnd("espnet").module(sample_rate=22050)
    front = featkit.FrontEnd("espnet", resampler="kaldi")
    graph = exported(front.module(sample_rate=22050).to(device()), voice).module()
    check(graph, front, voice, (12345, 2100, 7777), rate=22050)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"preset": "whisper"}, {"preset": "ast"}], ids=str)
def test_no_graph_cuts_audio_that_is_past_the_window(voice, options):
    module = featkit.FrontEnd(**options, pad_to=0.75).module().to(device())
    short, long = batch_of(voice, 8000, 5000), batch_of(voice, 13000, 5000)
    graphs = exported(module, voice, 12000).module(), torch.jit.trace(module, short)
    for run in (module, *graphs, torch.compile(module, backend="eager", dynamic=True)):
        run(*short)
        with pytest.raises((featkit.DataError, RuntimeError, AssertionError)):
            run(*long)


def test_a_module_takes_one_clip_or_a_batch_with_no_lengths(voice):
    front, (samples, _) = featkit.FrontEnd("parakeet"), batch_of(voice, 8000, 8000)
    module = front.module()
    assert_as_good(module(samples[1]).cpu(), front(samples[1].cpu().numpy()))
    # A card orders the sums of a mean by the size of the batch.
    slack = 1e-5 if samples.is_cuda else 0
    torch.testing.assert_close(module(samples)[1], module(samples[1]), rtol=slack, atol=slack)


@pytest.mark.parametrize("preset", ["whisper", "parakeet", "hifigan", "speech2text"])
def test_gradients_are_finite_even_in_silence(voice, preset):
    samples, lengths = batch_of(voice, 8000, 5000)
    samples[1] = 0
    features, _ = featkit.FrontEnd(preset, pad_to=0).module()(samples.requires_grad_(), lengths)
    (features[:, ::2] ** 2).sum().backward()
    assert samples.grad.isfinite().all() and samples.grad[0].any()


def test_a_modules_tables_are_contiguous_as_saving_a_graph_from_a_card_needs():
    module = featkit.FrontEnd(features="mfcc", num_ceps=2, then="add-deltas").module()
    assert {table.is_contiguous() for table in module.buffers()} == {True}


def test_a_model_neither_saves_nor_casts_the_modules_tables(voice):
    front = featkit.FrontEnd("espnet")
    module = copy.deepcopy(front.module()).to(device()).half()
    assert not module.state_dict()
    check(exported(module, voice).module(), front, voice, (9000, 3000))


class Calling(torch.nn.Module):
    backend = "auto"

    def forward(self, samples):
        return featkit.fbank(samples, backend=self.backend) + 1


@pytest.mark.parametrize(
    "record",
    [torch.jit.trace, lambda f, x: make_fx(f)(*x), torch.export.export],
    ids=["trace", "make_fx", "export"],
)
def test_the_function_is_not_baked_into_a_graph(voice, record):
    with pytest.raises(featkit.UsageError, match=r"(?s)cannot be traced.*module\(\)"):
        record(Calling(), (torch.tensor(voice),))


@pytest.mark.parametrize("record", [torch.jit.trace, torch.export.export], ids=["trace", "export"])
def test_the_function_on_the_torch_back_end_is_not_traced_for_one_length(voice, record):
    model = Calling()
    model.backend = "torch"
    with pytest.raises(featkit.UsageError, match=r"(?s)cannot be traced.*module\(\)"):
        record(model, (torch.tensor(voice),))


def test_the_function_is_right_under_compile(voice):
    compiled = torch.compile(Calling(), backend="eager")
    for samples in (voice[:8000], voice[8000:16000], voice[:5000]):
        np.testing.assert_array_equal(compiled(torch.tensor(samples)), featkit.fbank(samples) + 1)
