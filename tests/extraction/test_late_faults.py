"""A long utterance may prove bad when most of it has been written."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.data_dirs import assert_valid, read_list, stored_bytes
from tests.support.files import (
    assert_same,
    extract,
    refusal,
    refused,
    run,
    snapshot,
    store,
    table_of,
    wav_bytes,
    write,
)
from tests.support.long import DENSE, long_matrix, speech_of

SIDE_FILES = {"write_num_frames": "frames", "write_utt2dur": "seconds"}


@pytest.fixture
def sound(voice):
    """Lists a, b and c in wav.scp. b is long, and ends in NaN. Gives the others' features."""
    samples = {"a": voice[:2000], "c": voice[3000:4000]}
    for key, own in samples.items():
        write(f"{key}.wav", wav_bytes(own))
    spoiled = speech_of(voice, 64000) / 32768
    spoiled[-500] = np.nan
    soundfile.write("b.wav", spoiled, 16000, "FLOAT")
    write("wav.scp", "a a.wav\nb b.wav\nc c.wav\n")
    return {key: featkit.fbank(own, **DENSE) for key, own in samples.items()}


@pytest.mark.parametrize(
    ("output", "flags"),
    [
        (["out.ark", "out.scp"], {}),
        (["out.ark", "out.scp"], {"compress": True}),
        (["out.ark", "out.scp"], {"subtract_mean": True, "dtype": "float64"}),
        (["out.JOB.ark", "out.scp"], {"parts": 1}),
        (["ark,t:out.txt"], {}),
        (["ark:| cat > piped.ark"], {}),
        (["npy:out", "out.scp"], {}),
        (["htk:out"], {}),
        (["pickle:out"], {}),
        (["out.npz"], {}),
        (["out.pkl"], {}),
    ],
    ids=str,
)
def test_the_outputs_are_as_if_it_had_not_been_listed(sound, output, flags):
    def outputs(**more):
        summary = featkit.extract_fbank("wav.scp", *output, **DENSE, **SIDE_FILES, **flags, **more)
        files = {x: data for x, data in snapshot().items() if not x.startswith(".featkit/")}
        return summary.skipped, summary.frames, files | {"wav.scp": None}

    frames = sum(map(len, sound.values()))
    skipped, counted, files = outputs(skip_bad=1, jobs=2)
    assert (skipped, counted) == (1, frames)
    write("wav.scp", "a a.wav\nc c.wav\n")
    shutil.rmtree("out", ignore_errors=True)
    for name in files.keys() - {"wav.scp", "a.wav", "b.wav", "c.wav"}:
        Path(name).unlink(missing_ok=True)
    assert outputs() == (0, frames, files)


def test_standard_output_gets_none_of_it(sound):
    flags = "--frame-shift=0.125", "--skip-bad=1", "--rejects=rejects"
    written = run("fbank", *flags, "wav.scp", "-").stdout
    assert written == Path(store("sound.ark", sound)).read_bytes()
    assert Path("rejects").read_text().startswith("b\t") and "NaN" in Path("rejects").read_text()


def test_without_skip_bad_nothing_is_written(sound):
    assert "wav.scp:2" in refusal(**DENSE)


@pytest.mark.parametrize("compress", [False, True])
def test_a_data_directory_keeps_no_trace_of_it_in_its_statistics(sound, compress):
    for name, keys in {"with": "abc", "without": "ac"}.items():
        os.mkdir(name)
        write(f"{name}/wav.scp", "".join(f"{key} {key}.wav\n" for key in keys))
        write(f"{name}/utt2spk", "".join(f"{key} speaker\n" for key in keys))
        featkit.extract_data_dir(name, skip_bad=1, fix_data_dir=True, compress=compress, **DENSE)
    assert_valid("with")
    assert stored_bytes("with") == stored_bytes("without")
    assert table_of("with/cmvn.scp")["speaker"][0, -1] == sum(map(len, sound.values()))


def test_a_pack_keeps_no_trace_of_it():
    sound = {"a": np.ones((3, 80), "f4"), "c": np.full((4, 80), 2, "f4")}
    (spoiled := long_matrix())[-1, -1] = 1e9  # float16 cannot hold it.
    store("with.ark", {"a": sound["a"], "b": spoiled, "c": sound["c"]})
    store("without.ark", sound)
    for name, skipped in {"with": 1, "without": 0}.items():
        summary = featkit.pack(f"{name}.ark", name, dtype="float16", shuffle=False, skip_bad=1)
        assert summary.skipped == skipped
    ours, theirs = (
        {x.name: x.read_bytes() for x in Path(y).iterdir()} for y in ("with", "without")
    )
    assert ours == theirs
    assert_same(table_of("with"), sound)


def flip(path, place):
    data = bytearray(Path(path).read_bytes())
    data[place] ^= 0x10
    write(path, data)


@pytest.mark.parametrize("jobs", [1, 3])
def test_damage_in_any_frame_of_a_long_flac_file_is_found(voice, jobs):
    """Seams are less than four FLAC frames apart here, so every seam has damage on both sides."""
    soundfile.write("whole.flac", speech_of(voice, 14 * 4096), 16000)
    whole = Path("whole.flac").read_bytes()
    places = range(300, len(whole), len(whole) // 30)  # A frame is a fourteenth.
    for place in places:
        flip(write(f"{place}.flac", whole), place)
    write("good.wav", wav_bytes(voice[:800]))
    for ending in ("flac", "FLAC"):  # The one is decoded whole, and the other block by block.
        for place in places:
            os.rename(f"{place}.flac", f"{place}.{ending}")
        write("wav.scp", "".join(f"bad{x} {x}.{ending}\ngood{x} good.wav\n" for x in places))
        ours = extract(skip_bad="all", jobs=jobs, **DENSE)
        assert_same(ours, {f"good{x}": featkit.fbank(voice[:800], **DENSE) for x in places})


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
@pytest.mark.parametrize("form", ["pack", "npz", "deflated npz"])
def test_a_damaged_long_record_is_refused(form, share):
    table = {"long": np.round(long_matrix()), "next": np.ones((2, 80), "f4")}
    if form == "pack":
        featkit.pack(store("in.ark", table), source := "pack", shuffle=False)
        path = Path("pack/shard-000000.tar")
    else:
        method = zipfile.ZIP_STORED if form == "npz" else zipfile.ZIP_DEFLATED
        with zipfile.ZipFile(path := Path(source := "in.npz"), "w", method, compresslevel=1) as npz:
            for key, matrix in table.items():
                with npz.open(f"{key}.npy", "w") as member:
                    np.save(member, matrix)
    flip(path, int(share * path.stat().st_size))
    for job in (featkit.convert, featkit.compute_cmvn, featkit.pack):
        assert "long" in refused(job, source, "out")
    assert [problem["key"] for problem in featkit.inspect(source)["problems"]] == ["long"]
    featkit.convert(source, "out.ark", "out.scp", skip_bad=1)
    assert list(read_list("out.scp")) == ["next"]
    assert_same(table_of("out.ark"), {"next": table["next"]})


def test_a_slice_is_not_cut_from_a_short_record_that_fails_its_checksum():
    np.savez("in.npz", rec=np.ones((400, 80), "f4"))
    flip("in.npz", 60_000)
    write("segments", "early rec 0 0.5\n")
    assert "rec" in refused(featkit.slice_features, "in.npz", "segments", "out.ark")
