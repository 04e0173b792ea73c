"""Seeded random cuts, made by lhotse's own operations, and a comparison with its `load_audio`."""

import random
import warnings

import numpy as np
import soundfile
from lhotse import CutSet, MonoCut, Recording, SupervisionSegment

import featkit


def spoken_cut(path, text=None, speaker=None):
    """A cut of a whole file, with one supervision if it has a text."""
    cut = Recording.from_file(path).to_cut()
    if text:
        said = SupervisionSegment(cut.id, cut.id, 0, cut.duration, cut.channel, text, None, speaker)
        cut.supervisions = [said]
    return cut


def write_sounds(clips):
    """Mono cuts in several formats and at several rates, and stereo ones. All are at 16 kHz."""
    sounds = [samples[:20000] for samples in clips.values()]
    forms = [
        ("a.wav", sounds[0], 16000, "PCM_16"),
        ("b.flac", sounds[1][:15001], 16000, "PCM_16"),
        ("c.wav", sounds[2] / 9000, 16000, "FLOAT"),
        ("d.flac", sounds[3], 44100, "PCM_24"),
        ("e.wav", sounds[0][:7777], 8000, "PCM_16"),
        ("silent.wav", np.zeros(9000, np.int16), 16000, "PCM_16"),
        ("two.wav", np.stack(sounds[:2], 1), 16000, "PCM_16"),
        ("other-two.flac", np.stack(sounds[2:], 1)[:12345], 16000, "PCM_16"),
    ]
    cuts = []
    for name, samples, rate, subtype in forms:
        soundfile.write(name, samples, rate, subtype)
        cut = spoken_cut(name, f"words of {name}", name[0])
        cuts.append(cut if rate == 16000 else cut.resample(16000))
    right = MonoCut("right", 0.1, 0.7, 1, recording=cuts[-2].recording)
    return [*cuts[:-2], right], cuts[-2:]


def random_cuts(sounds, count, seed):
    """Cuts after one to four random operations. Those that lhotse cannot load are left out."""
    rng = random.Random(seed)

    def made(depth):
        if not depth:
            return rng.choice(sounds)
        cut = made(depth - 1)
        share = rng.uniform(0.1, 0.9)
        step = rng.choice(["pad", "append", "mix", "mix", "truncate", "speed", "volume", "mute"])
        snr = rng.choice([None, 0, rng.uniform(-10, 30)])
        if step == "pad":
            return cut.pad(cut.duration + share, direction=rng.choice(["left", "right", "both"]))
        if step == "append":
            return cut.append(made(rng.randrange(depth)), snr=snr)
        if step == "mix":
            offset = rng.choice([0, share * cut.duration, cut.duration + share])
            return cut.mix(made(rng.randrange(depth)), offset, allow_padding=True, snr=snr)
        if step == "truncate":
            offset = share * cut.duration / 2
            return cut.truncate(
                offset=offset, duration=(cut.duration - offset) * rng.uniform(0.5, 1)
            )
        if step == "speed":
            return cut.perturb_speed(rng.choice([0.9, 1.1]))
        if step == "volume":
            return cut.perturb_volume(3 * share)
        # What is left of a mix without its speech keeps a muted reference, and then mixes nested.
        noisy = cut.mix(rng.choice(sounds), snr=rng.uniform(0, 20), tag="noise")
        return noisy.unmix(tag="noise")[1]

    cuts = []
    while len(cuts) < count:
        try:
            with warnings.catch_warnings(action="ignore"):
                cut = made(rng.randint(1, 4)).with_id(f"cut{len(cuts):03d}")
                cut.load_audio()
        except (AssertionError, ValueError):
            continue
        cuts.append(cut)
    return CutSet.from_cuts(cuts)


def assert_same_samples(ours, theirs, key=""):
    """Equal but for the rounding of float32, and that of a resampler's sums."""
    assert ours.shape == theirs.shape, key
    tolerance = 3e-5 * np.abs(theirs).max()
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=key)


def assert_loads_as_lhotse(audio, cuts, **options):
    """`audio` is the manifest of these cuts, or a set of them. Each channel is compared."""
    corpus = featkit.open_corpus(audio, channel="each", **options)
    ours = [(utterance.key, utterance.load()[0]) for utterance in corpus]
    theirs = [(cut.id, samples) for cut in cuts for samples in cut.load_audio()]
    assert [key.rpartition("-")[0] for key, _ in ours] == [key for key, _ in theirs]
    for (key, samples), (_, wanted) in zip(ours, theirs, strict=True):
        assert_same_samples(samples, wanted, key)
