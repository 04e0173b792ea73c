"""`--parts N AUDIO out.JOB.ark out.scp`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.dask import dask_cluster
from tests.support.data_dirs import edit, read_list
from tests.support.files import assert_same, refused, run, table_of, wav_bytes, write
from tests.support.kaldi import kaldi, read_ark
from tests.support.oracles import need
from tests.support.parts import KEYS, drafts, forget, make_list, written

OUT = "out.JOB.ark", "out.scp"
SIDE_FILES = {"write_num_frames": "out.frames", "write_utt2dur": "out.seconds"}


@pytest.fixture(autouse=True)
def samples(voice):
    return make_list(voice)


def in_parts(audio="wav.scp", kind="fbank", **flags):
    flags = {"parts": 3, "jobs": 1, "device": "cpu", "allow_commands": True} | flags
    return getattr(featkit, f"extract_{kind}")(audio, *OUT, **flags)


def features(samples, kind=featkit.fbank, **options):
    return {key: kind(own, key=key, **options) for key, own in samples.items()}


def wav_archive(samples):
    return b"".join(key.encode() + b" " + wav_bytes(own) for key, own in samples.items())


@pytest.mark.parametrize("jobs", [2, 4])
@pytest.mark.parametrize(
    "audio", ["wav.scp", "audio", "audio/utt07.wav", "ark:wav.ark", "ark:cat wav.ark |"]
)
def test_the_index_of_any_audio_is_in_its_order(samples, audio, jobs):
    write("wav.ark", wav_archive(samples))
    keys = {"audio": sorted(KEYS), "audio/utt07.wav": ["utt07"]}.get(audio, KEYS)
    summary = in_parts(audio, jobs=jobs, dither=1)
    assert (summary.parts, summary.parts_made, summary.utterances) == (3, 3, len(keys))
    assert_same(table_of("out.scp"), features({key: samples[key] for key in keys}, dither=1))
    assert [key for n in (1, 2, 3) for key in read_ark(f"out.{n}.ark")] == keys
    assert in_parts(audio, dither=1).parts_made == 0 and not drafts()


@pytest.mark.parametrize("audio", ["ark:-", "-"])
def test_standard_input_is_known_by_its_contents_and_no_copy_of_it_stays(samples, audio):
    def said(samples):
        for key, own in samples.items():
            if (path := Path(f"audio/{key}.wav")).read_bytes() != wav_bytes(own):
                write(path, wav_bytes(own))
        stream = Path("wav.scp").read_bytes() if audio == "-" else wav_archive(samples)
        result = run("fbank", "--parts=3", "--jobs=4", audio, *OUT, input=stream)
        assert_same(table_of("out.scp"), features(samples))
        return result.stderr

    assert "3 of 3 parts made" in said(samples) and "0 of 3 parts made" in said(samples)
    assert "0 of 3" not in said(samples | {"utt07": samples["utt07"][::-1]})
    assert max(path.stat().st_size for path in Path(".featkit").iterdir()) < 8000


@pytest.mark.parametrize("jobs", [1, 4])
def test_segments_keep_their_order_though_each_recording_is_in_one_part(samples, jobs):
    cuts = [(key, tenths) for key in KEYS for tenths in range(3)]
    cuts = [cuts[i] for i in np.random.default_rng(0).permutation(len(cuts))]
    write("segments", "".join(f"{key}-{n} {key} 0.{n} 0.{n + 2}\n" for key, n in cuts))
    in_parts(segments="segments", jobs=jobs, **SIDE_FILES)
    expected = {f"{key}-{n}": samples[key][1600 * n :][:3200] for key, n in cuts}
    assert_same(table_of("out.scp"), features(expected))
    assert Path("out.frames").read_text() == "".join(f"{key} 18 \n" for key in expected)
    assert Path("out.seconds").read_text() == "".join(f"{key} 0.2 \n" for key in expected)
    homes = {(key[:5], place.split(":")[0]) for key, place in read_list("out.scp").items()}
    assert len(homes) == len(KEYS) and len({archive for _, archive in homes}) == 3


@pytest.fixture
def flawed():
    """One utterance is missing, and two in other parts are found bad only when they are read."""
    os.remove(f"audio/{KEYS[5]}.wav")
    for key in (KEYS[1], KEYS[10]):
        os.truncate(f"audio/{key}.wav", 999)
    return {"skip_bad": 3, "rejects": "out.rejects", "dither": 1} | SIDE_FILES


def test_threads_processes_and_single_parts_give_the_same_bytes(flawed):
    in_parts(**flawed)
    expected = written()
    for jobs in (2, 3, 4, 7):
        forget()
        in_parts(jobs=jobs, **flawed)
        assert written() == expected
    for name in ("out.JOB.ark", "out.{}.ark"):  # run.pl has replaced JOB in the second.
        forget()
        for part in (3, 1, 2):
            output = name.format(part), "out.scp"
            featkit.extract_fbank("wav.scp", *output, parts=3, part=part, **flawed)
        assert list(written()) == ["out.1.ark", "out.2.ark", "out.3.ark"]
        assert in_parts(**flawed).parts_made == 0 and written() == expected


@pytest.mark.slow
def test_a_cluster_gives_the_same_bytes(samples, flawed, tmp_path_factory):
    need("distributed")
    write("wav.ark", wav_archive(samples))
    with dask_cluster(tmp_path_factory.mktemp("dask"), workers=2) as (address, _):
        for audio in ("wav.scp", "audio", "ark:wav.ark", "ark:cat wav.ark |"):
            assert in_parts(audio, scheduler=address, **flawed).parts_made == 3
            on_cluster = written()
            # Its workers are in another folder, so their complaints name files in full.
            on_cluster["out.rejects"] = on_cluster["out.rejects"].replace(os.getcwdb() + b"/", b"")
            forget()
            in_parts(audio, **flawed)
            assert written() == on_cluster
            forget()


@pytest.mark.parametrize("jobs", [1, 4])
def test_the_limit_and_the_rejects_are_those_of_the_whole_list(samples, flawed, jobs):
    with pytest.raises(featkit.DataError, match="more than the 2 that"):
        in_parts(jobs=jobs, **flawed | {"skip_bad": 2})
    assert not Path("out.scp").exists() and not drafts()
    bad = [KEYS[5], KEYS[1], KEYS[10]]
    for _ in range(2):  # The second run has them from the records.
        assert in_parts(jobs=jobs, **flawed | {"skip_bad": "25%"}).skipped == 3
        assert [line.split("\t")[0] for line in Path("out.rejects").read_text().splitlines()] == bad
    valid = {key: own for key, own in samples.items() if key not in bad}
    assert_same(table_of("out.scp"), features(valid, dither=1))
    assert list(read_list("out.frames")) == list(valid)
    with pytest.raises(featkit.DataError, match="more than the 2 that"):
        in_parts(**flawed | {"skip_bad": 2})


@pytest.mark.parametrize(
    "flags", [{}, {"binary": False}, {"dtype": "float64"}, {"compress": True}], ids=str
)
def test_the_joined_archives_equal_a_run_without_parts_and_kaldi_reads_the_index(flags):
    in_parts(low_freq=20, dtype="float32")
    assert in_parts(**flags).parts_made == (3 if flags else 0)
    featkit.extract_fbank("wav.scp", "plain.ark", **flags)
    joined = b"".join(Path(f"out.{number}.ark").read_bytes() for number in (1, 2, 3))
    assert joined == Path("plain.ark").read_bytes()
    ours, plain = (kaldi("copy-feats", x, "ark:-").stdout for x in ("scp:out.scp", "ark:plain.ark"))
    assert ours == plain


def test_a_specifier_may_ask_for_text_and_for_the_index(samples):
    os.mkdir("exp")
    featkit.extract_fbank("wav.scp", "ark,t,scp:exp/JOB.txt,out.scp", parts=2)
    assert Path("exp/1.txt").read_text().startswith(f"{KEYS[0]}  [\n")
    assert read_list("out.scp")[KEYS[0]] == "exp/1.txt:6"
    for key, matrix in features(samples).items():
        np.testing.assert_allclose(featkit.load("out.scp", key), matrix, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("made", "change"),
    [
        (0, lambda: os.remove("out.scp")),
        (1, lambda: os.remove("out.2.ark")),
        (1, lambda: os.truncate("out.2.ark", 99)),
        (1, lambda: write(".featkit/out.3.record", "")),
        (1, lambda: os.utime("audio/utt07.wav", (1, 1))),
        (1, lambda: edit("wav.scp", "audio/utt07.wav", "cat audio/utt07.wav |")),
        (3, lambda: shutil.rmtree(".featkit")),
    ],
)
def test_a_second_run_makes_only_what_is_missing_or_stale(made, change):
    in_parts(**SIDE_FILES)
    expected = written()
    change()
    assert in_parts(**SIDE_FILES).parts_made == made and written() == expected


def test_fewer_parts_remove_the_old_ones_and_no_other_file(samples):
    in_parts(parts=5)
    write("out.9.ark", "not a part")
    in_parts(parts=2)
    assert list(written()) == ["out.1.ark", "out.2.ark", "out.9.ark", "out.scp"]
    assert_same(table_of("out.scp"), features(samples))


def test_other_features_under_the_same_names_are_made_again(samples):
    for kind in ("fbank", "mfcc", "fbank"):
        assert in_parts(kind=kind).parts_made == 3
        assert_same(table_of("out.scp"), features(samples, getattr(featkit, kind)))


@pytest.mark.parametrize("name", ["out.JOB.ark", "out.2.ark"])
def test_the_index_is_withdrawn_before_an_archive_is_replaced(name):
    in_parts()
    featkit.extract_fbank("wav.scp", name, "out.scp", parts=3, part=2)
    featkit.extract_fbank("wav.scp", f"other-{name}", "out.scp", parts=3, part=2)
    assert Path("out.scp").exists()
    featkit.extract_fbank("wav.scp", name, "out.scp", parts=3, part=2, num_mel_bins=40)
    assert not Path("out.scp").exists()


def test_a_run_that_fails_in_its_last_part_leaves_no_index_into_the_new_first():
    in_parts()
    os.truncate(f"audio/{KEYS[-1]}.wav", 999)
    with pytest.raises(featkit.DataError, match="truncated"):
        in_parts(num_mel_bins=40)
    assert read_ark("out.1.ark")[KEYS[0]].shape[1] == 40 and not Path("out.scp").exists()


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        (["out.ark", "out.scp"], {}, "needs JOB"),
        (["JOB/out.ark"], {}, "needs JOB"),
        (["out.1.ark"], {"part": 2}, "needs JOB"),
        (["out.12.ark"], {"part": 2}, "needs JOB"),
        (["out.JOB.ark", "out.JOB.scp"], {}, "share one index"),
        (["out.2.ark", "out.2.scp"], {"part": 2}, "share one index"),
        (["-"], {}, "archives in files"),
        (["ark:| cat > JOB"], {}, "archives in files"),
        (["out.JOB.npz"], {}, "archives in files"),
        (["npy:JOB"], {}, "archives in files"),
        (OUT, {"parts": 0}, "--parts must be"),
        (OUT, {"parts": None, "part": 1}, "--part needs --parts"),
        (OUT, {"part": 4}, "--part must be 1 to 3"),
        (OUT, {"part": 0}, "--part must be 1 to 3"),
        (OUT, {"scheduler": ""}, "empty name"),
        (OUT, {"dtype": "float16"}, "cannot hold float16"),
    ],
)
def test_misuse_is_refused_before_anything_is_written(output, flags, cause):
    flags = {"parts": 3, "error": featkit.UsageError} | flags
    assert cause in refused(featkit.extract_fbank, "wav.scp", *output, **flags)


@pytest.mark.parametrize("role", ["archive", "recording", "list", "list as the index"])
def test_an_output_that_is_an_input_is_refused(samples, role):
    audio = "wav.scp"
    if role == "archive":
        audio = "ark:" + write("out.2.ark", wav_archive(samples))
    elif role == "recording":
        edit("wav.scp", "audio/utt07.wav", shutil.copy("audio/utt07.wav", "out.2.ark"))
    else:
        audio = "scp:" + shutil.copy("wav.scp", "out.2.ark" if role == "list" else "out.scp")
    assert "input" in refused(in_parts, audio, error=featkit.FeatkitError)


@pytest.mark.parametrize("flag", [*SIDE_FILES, "rejects"])
def test_a_side_file_that_is_one_of_the_archives_is_refused(flag):
    assert "out.2.ark" in refused(in_parts, error=featkit.FeatkitError, **{flag: "out.2.ark"})


def test_a_folder_for_each_part_is_refused_with_the_cause():
    message = refused(featkit.extract_fbank, "wav.scp", "JOB/out.JOB.ark", parts=2)
    assert "no folder JOB" in message and "only in the archive's own name" in message


def test_job_without_parts_is_warned_of():
    assert "without --parts" in run("fbank", "wav.scp", *OUT).stderr
    assert list(read_ark("out.JOB.ark")) == KEYS


def test_a_fault_in_a_piped_archive_is_not_blamed_on_its_copy(samples):
    stream = wav_archive(samples | {"utt07": samples["utt07"][:100]})
    said = run("fbank", "--parts=2", "ark:-", *OUT, input=stream, status=1).stderr
    assert "utt07" in said and "standard input" in said and ".featkit" not in said
