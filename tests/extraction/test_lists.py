"""The cuts and segments that describe a table stay true of it."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.files import assert_same, run, table_of, wav_bytes, write
from tests.support.oracles import need


@pytest.fixture(autouse=True)
def _corpus(voice):
    write("a.wav", wav_bytes(np.resize(voice, 6 * 16000)))
    write("b.wav", wav_bytes(voice[:16000]))
    write("wav.scp", "a a.wav\nb b.wav\n")
    write("text", "a six seconds\nb one second\n")


def cuts_of(audio="wav.scp", **options):
    need("lhotse")
    import lhotse

    featkit.extract_fbank(audio, "x.ark", write_cuts="new.jsonl", **options)
    lhotse.validate(cuts := lhotse.load_manifest("new.jsonl").to_eager(), read_data=True)
    return cuts


@pytest.mark.parametrize(("preset", "snipped"), [("whisper", 0), ("ast", 0.02)])
def test_cuts_of_padded_features_last_as_long_as_their_audio(preset, snipped):
    cuts, table = cuts_of(preset=preset, text="text"), table_of("x.ark")
    assert [(x.duration, x.supervisions[0].duration, x.supervisions[0].text) for x in cuts] == [
        (6 - snipped, 6 - snipped, "six seconds"),
        (1 - snipped, 1 - snipped, "one second"),
    ]
    np.testing.assert_array_equal(
        cuts["a"].load_features(), table["a"][: round(600 - 100 * snipped)]
    )


def test_pieces_keep_the_transcripts_that_lie_within_them(caplog):
    cuts = cuts_of(preset="whisper", chunk=4, text="text")
    found = {x.id: (x.start, x.duration, x.supervisions[0].text) for x in cuts}
    assert found == {"a-0000": (0, 4, None), "a-0001": (4, 2, None), "b-0000": (0, 1, "one second")}
    assert "cuts through the transcript of a-0000" in caplog.text

    import lhotse

    whole = lhotse.Recording.from_file("a.wav").to_cut()
    whole.supervisions = [
        lhotse.SupervisionSegment(text, "a", start, duration, text=text, speaker="s")
        for text, start, duration in [("early", 0.5, 2), ("across", 3, 1.5), ("late", 5, 1)]
    ]
    lhotse.CutSet([whole]).to_file("old.jsonl")
    pieces = cuts_of("old.jsonl", preset="whisper", chunk=4)
    assert [[(x.start, x.duration, x.text, x.speaker) for x in y.supervisions] for y in pieces] == [
        [(0.5, 2, "early", "s"), (3, 1, None, "s")],
        [(0, 0.5, None, "s"), (1, 1, "late", "s")],
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "whisper"},
        {"preset": "parakeet"},
        {"preset": "hifigan"},
        {"use_energy": True},
        {"log_base": "dB"},
        {"then": "add-deltas"},
    ],
    ids=str,
)
def test_lhotse_does_not_mix_features_that_are_no_log_mel_power(options):
    first, second = cuts_of(**options)
    with pytest.raises((KeyError, ValueError), match=r"featkit|does not support"):
        first.mix(second).load_features()


def test_lhotse_mixes_plain_features():
    first, second = cuts_of(preset="lhotse")
    expected = first.load_features()
    expected[:100] = np.logaddexp(expected[:100], second.load_features())
    np.testing.assert_allclose(first.mix(second).load_features(), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["old.jsonl", "old.jsonl.gz"])
@pytest.mark.parametrize("rerun", [[], ["--part=1"]])
def test_cuts_are_withdrawn_before_an_archive_that_they_point_into(name, rerun):
    job = "fbank", "--jobs=1", "--parts=2", f"--write-cuts={name}", "wav.scp", "o.JOB.ark", "o.scp"
    run(*job)
    run(*job, *rerun)
    assert os.path.exists(name)
    os.truncate("b.wav", 5000)
    run(*job, "--sample-scale=1", *rerun, status=0 if rerun else 1)
    assert not os.path.exists(name) and not os.path.exists("o.scp")


def test_cuts_never_stand_beside_another_archive_while_a_job_is_published(monkeypatch):
    def watched(call):
        def step(*arguments):
            call(*arguments)
            if os.path.exists("cuts.jsonl.gz"):
                cut = json.loads(
                    gzip.decompress(Path("cuts.jsonl.gz").read_bytes()).split(b"\n")[0]
                )
                assert cut["features"]["num_features"] == table_of("o.ark")["a"].shape[1]
            seen.append([os.path.exists(name) for name in ("cuts.jsonl.gz", "o.scp")])

        return step

    featkit.extract_fbank("wav.scp", "o.ark", "o.scp", write_cuts="cuts.jsonl.gz")
    seen = []
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    featkit.extract_fbank("wav.scp", "o.ark", "o.scp", write_cuts="cuts.jsonl.gz", num_mel_bins=9)
    assert seen[-3:] == [[False, False], [True, False], [True, True]]


@pytest.mark.parametrize("parts", [None, 2])
@pytest.mark.parametrize("chosen", [{"channel": "each"}, {"channel": 0}, {"segments": "sides"}])
@pytest.mark.parametrize(("preset", "rate"), [("parakeet", 16000), ("wenet", 44100)])
def test_written_segments_give_the_same_features_again(voice, preset, rate, chosen, parts):
    both = np.stack([voice, voice[::-1]], axis=1)
    soundfile.write("two.wav", np.resize(both, (3 * rate, 2)), rate)
    soundfile.write("one.wav", np.resize(voice, 3 * rate), rate)
    write("wav.scp", "two two.wav\none one.wav\n")
    write("sides", "l two 0.1234 2.5 0\nr two 0.3 2.9 1\nm one 0.77 3 0\n")
    options = {"preset": preset, "chunk": 0.4321, "min_duration": 0.1, "parts": parts} | chosen
    featkit.extract_fbank("wav.scp", "f.JOB.ark", "f.scp", write_segments="new", **options)
    featkit.extract_fbank("wav.scp", "again.ark", preset=preset, segments="new")
    assert_same(table_of("again.ark"), table_of("f.scp"))
    lines = [line.split() for line in Path("new").read_text().splitlines()]
    assert {(x[1], len(x)) for x in lines} == {("two", 5), ("one", 4)}
