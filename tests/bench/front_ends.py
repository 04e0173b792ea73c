"""The benchmarks of the models' front ends, on one thread. Each yields rows of the table."""

import functools
import warnings

import numpy as np

import featkit
from tests.bench.internals import has_avx512
from tests.bench.measure import faster, interleaved
from tests.support import libraries
from tests.support.definitions import DEFINITIONS, assert_as_good, rate_of

SECONDS = 12


def _speech(corpora, count):
    return np.resize(corpora.speech, count) / np.float32(32768)


def _one_thread(benchmark):
    @functools.wraps(benchmark)
    def limited(corpora):
        import threadpoolctl
        import torch

        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        with threadpoolctl.threadpool_limits(1), warnings.catch_warnings(action="ignore"):
            yield from benchmark(corpora)
        torch.set_num_threads(threads)

    return limited


def _race(work, beside, ours, theirs, target, repeats=5):
    return faster(work, beside, *interleaved([ours, theirs], 30, repeats), target)


@_one_thread
def whisper(corpora):
    import asrfront

    samples = _speech(corpora, SECONDS * 16000)
    for form, pad_to in (("padded", 30), ("not padded", 0)):
        ours = functools.partial(featkit.FrontEnd("whisper", pad_to=pad_to), samples)
        theirs = functools.partial(asrfront.whisper.log_mel, samples, pad_or_trim=bool(pad_to))
        assert_as_good(ours(), theirs().T)
        target = 3 if has_avx512() else 2
        yield _race(f"`whisper`, {SECONDS} s, {form}", "asrfront", ours, theirs, target, 20)


@_one_thread
def presets(corpora):
    for preset in DEFINITIONS:
        seconds = 10 if preset == "ast" else SECONDS
        samples = _speech(corpora, seconds * rate_of(preset))
        calls = [
            functools.partial(x, samples)
            for x in (featkit.FrontEnd(preset), libraries.reference(preset))
        ]
        assert_as_good(calls[0](), calls[1](), largest=0.1)
        peer = "transformers" if preset in libraries.CLASSES else _PEERS.get(preset, "torchaudio")
        yield _race(f"`{preset}`, {seconds} s", peer, *calls, 20 if preset == "whisper" else 4)


_PEERS = {"librosa": "librosa", "espnet": "its calls to torch", "hifigan": "its calls to torch"}


@_one_thread
def adapter(corpora):
    from featkit.adapters import for_transformers

    samples, theirs = _speech(corpora, SECONDS * 16000), libraries.extractor("whisper")
    calls = [
        functools.partial(libraries.through(x), samples) for x in (for_transformers(theirs), theirs)
    ]
    assert_as_good(calls[0](), calls[1]())
    yield _race(f"`for_transformers` of Whisper's, {SECONDS} s", "the same without", *calls, None)


@_one_thread
def stream(corpora):
    import kaldi_native_fbank as knf

    pieces, front = (
        _speech(corpora, SECONDS * 16000).reshape(-1, 1600),
        featkit.FrontEnd("lhotse", snip_edges=True, high_freq=0),
    )
    options = knf.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80

    def ours():
        stream = front.stream()
        return [*map(stream.accept, pieces), stream.finish()]

    def theirs(form):
        stream, rows = knf.OnlineFbank(options), []
        for piece in pieces:
            stream.accept_waveform(16000, form(piece))
            rows += map(stream.get_frame, range(len(rows), stream.num_frames_ready))
        stream.input_finished()
        return rows

    # It takes arrays or lists, and gets whichever is faster for it.
    peers = [functools.partial(theirs, form) for form in (np.asarray, np.ndarray.tolist)]
    assert_as_good(np.concatenate(ours()), np.array(peers[0]()), largest=0.1)
    mine, *others = interleaved([ours, *peers], 30, 3)
    work = f"a stream of {SECONDS} s in pieces of 100 ms"
    yield faster(work, "kaldi-native-fbank", mine, min(others), 5)


BENCHMARKS = [whisper, presets, adapter, stream]
