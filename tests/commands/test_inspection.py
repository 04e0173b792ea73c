import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.backends import need
from tests.support.files import extract, run, store, write
from tests.support.kaldi import kaldi


def problems(*arguments):
    report = json.loads(run("inspect", "--json", *arguments, status=1).stdout)
    return [(problem["key"], problem["problem"]) for problem in report["problems"]]


def assert_problems(found, expected):
    assert sorted(key for key, _ in found) == sorted(expected), found
    assert all(expected[key] in text for key, text in found), found


def test_a_valid_table_is_described(feats):
    report = json.loads(run("inspect", "--json", "--frame-shift=20", "feats.scp").stdout)
    rows = np.concatenate(list(feats.values())).astype("f8")
    assert (report["utterances"], report["frames"], report["problems"]) == (4, len(rows), [])
    assert report["hours"] == pytest.approx(len(rows) * 0.02 / 3600)
    assert (report["dimensions"], report["encodings"]) == ({"80": 4}, {"FM": 4})
    assert list(report["values"].values()) == pytest.approx(
        [rows.min(), rows.max(), rows.mean(), rows.std()]
    )
    assert sum(one["count"] for one in report["histogram"]) == 4
    shown = run("inspect", "-", input=Path("feats.ark").read_bytes()).stdout.decode()
    assert f"{len(rows)}, at 100 a second" in shown and "█" in shown and "No problems" in shown


def test_every_problem_of_a_table_is_listed_with_its_key(feats):
    odd = {"nan": np.full((2, 80), np.nan), "empty": np.zeros((0, 0)), "narrow": np.ones((2, 3))}
    store("odd.ark", feats | odd, "odd.scp")
    expected = {
        "nan": "160 of its values",
        "empty": "is empty",
        "narrow": "is 3, where most are 80",
    }
    more = "gone gone.ark:3\nstale odd.ark:77\nspk1-utt1 odd.ark:10\n"
    write("odd.scp", Path("odd.scp").read_text() + more)
    in_scp = {"gone": "No such file", "stale": "no entry starts", "spk1-utt1": "on line 1 too"}
    assert_problems(problems("odd.scp"), expected | in_scp)
    first = Path(store("first.ark", {"spk1-utt1": np.ones((1, 80))})).read_bytes()
    write("odd.ark", Path("odd.ark").read_bytes() + first + b"cut" + first[9:-1])
    assert_problems(
        problems("odd.ark"), expected | {"spk1-utt1": "comes twice", "cut": "truncated"}
    )


@pytest.mark.parametrize("source", ["wav.scp", "other.scp", "clips", "wav.ark", "."])
def test_audio_is_recognised_in_every_form(clips, source):
    shutil.copy("wav.scp", "other.scp")
    write(
        "wav.ark",
        b"".join(f"{key} ".encode() + Path(f"clips/{key}.wav").read_bytes() for key in clips),
    )
    report = featkit.inspect(source)
    assert (report["kind"], report["sample_rates"], report["problems"]) == (
        "audio",
        {"16000": 4},
        [],
    )
    assert report["hours"] == pytest.approx(sum(map(len, clips.values())) / 16000 / 3600)


def test_problems_are_found_in_a_data_directory_before_extraction(clips, voice):
    os.mkdir("data")
    soundfile.write("two.flac", np.stack([voice, voice], axis=1), 8000, "PCM_24")
    write("cut.wav", Path("clips/spk1-utt1.wav").read_bytes()[:9000])
    write("data/wav.scp", "r1 clips/spk1-utt1.wav\nr2 two.flac\nr3 cut.wav\nr4 gone.wav\n")
    write(
        "data/segments", "a r1 0 1\nb r2 0 2\nc r3 0 0.1\nd r4 0 1\ne r1 0 9\nf r9 0 1\ng r1 0 1\n"
    )
    write("data/utt2spk", "".join(f"{key} one\n" for key in "abcdef"))
    write("data/text", "a\nb words\nc x\nd x\ne x\nf x\ng x\nh extra\n")
    expected = {"c": "truncated", "d": "No such file", "e": "ends at 9.00 s", "f": "r9, not in"}
    expected |= {"g": "not in utt2spk", "h": "h is in text, but not in utt2spk, segments"}
    assert_problems(problems("data"), expected)
    report = featkit.inspect("data")
    assert report["sample_rates"] == {"16000": 2, "8000": 1} and report["channels"] == {
        "1": 2,
        "2": 1,
    }
    assert report["encodings"] == {"PCM_16": 2, "FLAC PCM_24": 1}


def test_problems_are_found_in_a_data_directory_after_extraction(feats):
    write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in feats))
    write("spk2utt", "spk1 spk1-utt1 spk1-utt2 spk2-utt2\nspk2 spk2-utt1\n")
    write(
        "utt2num_frames",
        "".join(f"{key} {len(x) + (key == 'spk1-utt2')}\n" for key, x in feats.items()),
    )
    assert_problems(
        problems("."), {"spk2-utt2": "disagree on the speaker", "spk1-utt2": "says 193"}
    )


def test_a_data_directory_that_is_not_sorted_by_bytes_gets_a_warning(clips, caplog):
    write("wav.scp", "".join(f"{key} clips/spk1-utt1.wav\n" for key in ("B", "a", "a-1", "a1")))
    write("text", "B\na\na-1\na1\n")
    assert featkit.inspect(".")["problems"] == [] and "sorted" not in caplog.text
    write("text", "a\na1\na-1\nB\n")
    assert featkit.inspect(".")["problems"] == []
    assert "text is not sorted as by `LC_ALL=C sort`: a-1 comes after a1" in caplog.text


def test_a_line_of_spk2utt_may_be_of_any_length(clips):
    keys = [f"{number:02d}{'x' * 4000}" for number in range(20)]
    write("wav.scp", "".join(f"{key} clips/spk1-utt1.wav\n" for key in keys))
    write("utt2spk", "".join(f"{key} one\n" for key in keys))
    write("spk2utt", f"one {' '.join(keys)}\n")
    assert featkit.inspect(".")["problems"] == []


def test_a_key_is_drawn_with_low_bins_at_the_bottom():
    matrix = np.zeros((300, 40), "f4")
    matrix[150:, :20] = 9
    store("a.ark", {"[red]$x$": matrix, "other": np.full((1, 1), np.nan)})
    lines = (
        run("inspect", "a.ark", "[red]$x$", env=os.environ | {"COLUMNS": "47"})
        .stdout.decode()
        .splitlines()
    )
    assert lines[0] == "a.ark: [red]$x$"
    top, bottom = (next(line for line in lines if line.startswith(f"{n:>5} ")) for n in (39, 0))
    assert top[6:].strip() == "" and bottom[6:] == " " * 20 + "@" * 20
    assert "Did you mean other?" in run("inspect", "a.ark", "othre", status=1).stderr


@pytest.mark.parametrize("source", ["feats.scp", "wav.scp"])
def test_a_plot_is_a_png_of_the_features(feats, source):
    need("matplotlib")
    from matplotlib.image import imread

    run("inspect", source, "spk1-utt1", "--plot", "a.png")
    assert len(np.unique(imread("a.png").reshape(-1, 4), axis=0)) > 200
    np.testing.assert_array_equal(
        featkit.inspect(source, "spk1-utt1")["matrix"], feats["spk1-utt1"]
    )


def test_kaldis_own_features_pass_the_comparison(feats):
    kaldi("compute-fbank-feats", "--dither=0", "--num-mel-bins=80", "scp:wav.scp", "ark:kaldi.ark")
    assert (
        "log-mel: amplitudes"
        in run("inspect", "feats.scp", "--against", "kaldi.ark").stdout.decode()
    )


def test_cepstra_are_compared_by_their_own_rule(clips):
    kaldi("compute-mfcc-feats", "scp:wav.scp", "ark:mfcc.ark")
    table = dict(featkit.read("mfcc.ark"))
    table["spk2-utt1"][40, 12] += 0.2  # As an amplitude, this would vanish beside the first column.
    comparison = featkit.inspect("mfcc.ark", against=store("changed.ark", table))["comparison"]
    assert comparison["different"] == 1 and "mean difference" in comparison["rule"]
    assert list(comparison["worst"].values())[:3] == ["spk2-utt1", 40, 12]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sample_scale": 1}, "--sample-scale"),
        ({"snip_edges": False}, "--snip-edges"),
        ({"num_mel_bins": 23}, "--num-mel-bins is 80 and 23"),
        ({"use_energy": True}, "--use-energy"),
        ({"frame_shift": 20}, "--frame-shift"),
        ({"dither": 1}, "--dither"),
        ({"subtract_mean": True}, "CMVN"),
        ({"compress": True}, "compression"),
        ({"window_type": "rectangular"}, None),
    ],
)
def test_a_known_signature_names_its_cause(feats, options, cause):
    featkit.extract_fbank("wav.scp", "other.ark", **options)
    comparison = featkit.inspect("feats.ark", against="other.ark")["comparison"]
    assert comparison["different"] == 4
    assert cause in comparison["likely_cause"] if cause else comparison["likely_cause"] is None


@pytest.mark.parametrize("use_energy", [True, False])
def test_dither_is_recognised_in_cepstra_too(clips, use_energy):
    for dither in (0, 1):
        featkit.extract_mfcc("wav.scp", f"{dither}.ark", dither=dither, use_energy=use_energy)
    assert "--dither" in featkit.inspect("0.ark", against="1.ark")["comparison"]["likely_cause"]


@pytest.mark.parametrize("method", [2, 3, 5])
@pytest.mark.parametrize("kind", ["fbank", "mfcc"])
def test_kaldis_features_pass_where_both_are_compressed(clips, kind, method):
    compress = "--compress=true", f"--compression-method={method}"
    kaldi(f"compute-{kind}-feats", "--dither=0", "scp:wav.scp", "ark:plain.ark")
    kaldi("copy-feats", *compress, "ark:plain.ark", "ark:kaldi.ark")
    run(kind, "--preset=kaldi", "--dither=0", *compress, "wav.scp", "ours.ark")
    assert featkit.inspect("ours.ark", against="kaldi.ark")["problems"] == []


def test_compression_excuses_neither_an_offset_nor_one_wrong_value(feats):
    table = {"offset": feats["spk1-utt1"], "one": feats["spk1-utt2"]}
    changed = {"offset": table["offset"] + 0.02, "one": table["one"].copy()}
    changed["one"].flat[changed["one"].argmax()] -= 0.5
    for name, matrices in {"a": table, "b": changed}.items():
        run("convert", "--compress", store("plain.ark", matrices), f"{name}.ark")
    assert sorted(key for key, _ in problems("a.ark", "--against", "b.ark")) == ["offset", "one"]


def test_a_tolerance_and_keys_on_one_side_only(feats):
    shifted = {key: matrix + 0.01 for key, matrix in extract().items()}
    shifted["extra"] = shifted.pop("spk1-utt1")
    found = problems("feats.ark", "--against", store("other.npz", shifted), "--tolerance=0.011")
    assert_problems(found, {"spk1-utt1": "not in other.npz", "extra": "only in other.npz"})
    assert len(problems("feats.ark", "--against", "other.npz", "--tolerance=0.009")) == 5


def test_columns_of_another_kind_cannot_hide_beside_loud_bins(feats):
    rng, loud = np.random.default_rng(0), feats["spk1-utt1"] + 20
    for name in ("a.ark", "b.ark"):
        store(name, {"utt": np.hstack([loud, rng.normal(0, 0.5, (len(loud), 3))])})
    assert featkit.inspect("a.ark", against="b.ark")["comparison"]["worst"]["bin"] >= 80


def test_a_plot_never_replaces_its_input(feats):
    need("matplotlib")
    shutil.copy("feats.ark", "a.png")
    assert "not a PNG" in run("inspect", "a.png", "spk1-utt1", "--plot=a.png", status=1).stderr
    assert Path("a.png").read_bytes() == Path("feats.ark").read_bytes()


def test_a_command_is_taken_for_audio_or_features_by_its_output_and_not_by_its_words(feats):
    matrix = feats["spk1-utt1"]
    Path("matrix.wav").write_bytes(Path(store("one.ark", {"a": matrix})).read_bytes()[2:])
    Path("sound.ark").write_bytes(Path("clips/spk1-utt1.wav").read_bytes())
    for name, kind in {"matrix.wav": "features", "sound.ark": "audio"}.items():
        write("list.scp", f"a cat {name} |\n")
        report = featkit.inspect("list.scp", allow_commands=True)
        assert (report["kind"], report["utterances"], report["problems"]) == (kind, 1, [])


def test_no_command_is_run_to_tell_the_kind_where_commands_are_not_allowed(clips):
    write("list.scp", "a touch ran; cat clips/spk1-utt1.wav |\n")
    assert b"1 shell command was not run" in run("inspect", "list.scp", status=1).stdout
    assert not Path("ran").exists()
