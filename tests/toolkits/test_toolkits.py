"""From the file to the model's input, beside each toolkit. The toolkits run in sides/."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.definitions import assert_as_good
from tests.support.files import ROOT, run, table_of, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*cover no FFT bin")]
NEMO = "nemo-3.0", "nemo-2.4"
OLD_NEMO = {"edges": "reflect", "drop_last_frame": False}
WENET = {"sample_frequency": 16000, "allow_upsample": True, "allow_downsample": True, "channel": 0}


def assert_close(ours, theirs, mean=1e-4, largest=0.05):
    assert ours.shape == theirs.shape
    errors = abs(ours - theirs)
    assert errors.mean() < mean and errors.max() < largest, f"{errors.mean()=}, {errors.max()=}"


def compare(place, variant, *, clips="", check=assert_close, preset=None, **options):
    """The command and `FrontEnd`, with the variant's config or a `preset`, on the matching `clips`.

    Only a tiny clip may be refused, by featkit or by the toolkit.
    """
    theirs, paths = np.load(place / f"{variant}.npz"), sorted((place / "clips").iterdir())
    paths = {path.stem: path for path in paths if re.search(clips, path.stem)}
    write("wav.scp", "".join(f"{key} {path}\n" for key, path in paths.items()))
    if preset:
        front, source = featkit.FrontEnd(preset, **options), f"--preset={preset}"
    else:
        front = featkit.FrontEnd.from_model(place / variant, **options)
        source = f"--model={place / variant}"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    kind = "mfcc" if variant == "mfcc" else "fbank"
    run(kind, source, *flags, "--skip-bad=50%", "wav.scp", "out.ark")
    ours = table_of("out.ark")
    compared = [key for key in paths if key in ours and key in theirs]
    assert compared and all(key.startswith("tiny") for key in paths.keys() - compared)
    for key in compared:
        print(key)  # to be shown with a failure
        check(ours[key], theirs[key])
        np.testing.assert_array_equal(front(paths[key]), ours[key])


@pytest.mark.parametrize("variant", ["usual", "silent", "unusual"])
@pytest.mark.parametrize("version", NEMO)
def test_nemo_with_its_classic_loader(side, version, variant):
    compare(side(version), variant)


def test_nemo_with_its_lhotse_loader(side):
    compare(side("nemo-3.0"), "lhotse")
    # lhotse may keep one sample fewer after resampling, which shows where the end is reflected.
    compare(side("nemo-2.4"), "lhotse", clips="-8000-|-16000-")


def test_the_parakeet_preset_is_nemos(side):
    compare(side("nemo-3.0"), "usual", preset="parakeet")
    compare(side("nemo-2.4"), "usual", preset="parakeet", **OLD_NEMO)


def test_flags_give_an_older_model_the_padding_of_a_newer_nemo(side):
    new, old = (side(version) for version in NEMO)
    front = featkit.FrontEnd.from_model(old / "usual", edges="zeros", drop_last_frame=True)
    assert front == featkit.FrontEnd.from_model(new / "usual")


def test_the_offsets_of_a_nemo_manifest_are_those_of_its_lhotse_loader(side):
    place = side("nemo-3.0")
    featkit.extract_fbank(place / "manifest.json", "out.ark", model=place / "lhotse")
    theirs = np.load(place / "manifest.npz").values()
    for pair in zip(table_of("out.ark").values(), theirs, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("variant", ["silent", "8k", "22k", "44k", "mixed", "unused", "owsm"])
def test_espnet(side, variant):
    compare(side("espnet"), variant)


@pytest.mark.parametrize("variant", ["volume", "owsm-volume"])
def test_espnet_with_its_volume_normalised(side, variant):
    place = side("espnet")
    compare(place, variant, clips="mono")
    with pytest.raises(featkit.DataError, match=r"(?s)has 2 channels.*channel=0"):
        featkit.FrontEnd.from_model(place / variant)(place / "clips/odd-16000-stereo.wav")


def test_the_espnet_preset_is_its_default(side):
    compare(side("espnet"), "silent", preset="espnet")


def test_an_espnet_recipe_means_what_the_config_that_espnet_makes_of_it_does(side):
    recipes = list(side("espnet").glob("*/recipe.yaml"))
    assert recipes
    for recipe in recipes:
        assert featkit.FrontEnd.from_model(recipe) == featkit.FrontEnd.from_model(recipe.parent)


@pytest.mark.parametrize(
    "variant", ["usual", "unusual", "statistics", "listed", "unlisted", "campplus", "eres2net"]
)
def test_funasr(side, variant):
    # For a clip that is shorter than a frame, FunASR shortens the frame.
    compare(side("funasr"), variant, clips="^(?!tiny)")


def test_the_funasr_preset_is_its_usual_front_end(side):
    place = side("funasr")
    compare(place, "usual", preset="funasr")
    compare(place, "statistics", preset="funasr", global_cmvn=place / "statistics/am.mvn")


def test_every_class_of_funasr_that_ignores_the_configs_front_end_is_known(side):
    classes = json.loads((side("funasr") / "classes.json").read_text())
    assert len(classes) > 60
    for name, calls in classes.items():
        config = {"model": name, "frontend": "WavFrontend", "frontend_conf": {"n_mels": 40}}
        write("config.yaml", json.dumps(config))
        if calls == ["def inference("]:
            with pytest.raises(featkit.DataError, match="does not use the config's front end"):
                featkit.FrontEnd.from_model(".")
        else:
            columns = 80 if "extract_feature(" in calls else 40
            assert featkit.FrontEnd.from_model(".").columns == columns, name


@pytest.mark.parametrize("variant", ["usual", "8k", "log-mel"])
def test_wenet(side, variant):
    compare(side("wenet"), variant)


def test_wenets_mfcc(side):
    compare(side("wenet"), "mfcc", check=lambda *pair: assert_close(*pair, mean=5e-4))


def test_the_wenet_preset_resamples_as_wenet_does(side):
    compare(side("wenet"), "usual", preset="wenet", **WENET)


def test_a_wenet_model_has_the_segments_of_its_dataset_and_not_those_of_its_script(side):
    place = side("wenet")
    theirs = np.load(place / "data.npz")
    run("fbank", "--model", place / "usual", place / "data.list", "model.ark")
    ours = table_of("model.ark")
    assert list(ours) == list(theirs)
    for key in theirs:
        assert_close(ours[key], theirs[key], mean=5e-4, largest=0.2)  # 8 kHz leaves faint bins.
    featkit.extract_fbank(place / "data.list", "script.ark", preset="wenet", **WENET)
    assert any(len(rows) != len(theirs[key]) for key, rows in featkit.read("script.ark"))


def before_the_padding(ours, theirs):
    assert_close(ours[: len(theirs)], theirs)


@pytest.mark.parametrize(
    ("variant", "check"), [("openai", assert_close), ("faster", before_the_padding)]
)
def test_whisper(side, variant, check):
    place = side("whisper")
    compare(place, variant, clips="16000-mono", check=check)
    compare(place, variant, clips="16000-mono", check=check, preset="whisper")
    compare(place, f"{variant}-librosa", check=check)


def test_whisper_takes_other_audio_through_ffmpeg(side):
    """Both Whispers resample and mix with FFmpeg, to 16 bits. The docs give this command."""
    place, page = side("whisper"), (ROOT / "docs/front-ends.md").read_text()
    command = re.search(r"`utt1 (ffmpeg .*? \|)`", page)[1]
    paths = sorted((place / "clips").iterdir())
    write("wav.scp", "".join(f"{x.stem} {command.replace('utt1.mp3', str(x))}\n" for x in paths))
    run("fbank", "--preset=whisper", "wav.scp", "out.ark")
    openai, faster = (np.load(place / f"{variant}.npz") for variant in ("openai", "faster"))
    ours = table_of("out.ark")
    assert list(ours) == list(openai)
    for key in ours:
        assert_close(ours[key], openai[key])
        # faster-whisper brings another build of FFmpeg, which rounds some samples differently.
        assert_close(ours[key][: len(faster[key])], faster[key], mean=2e-3, largest=0.2)


def test_the_rows_of_a_speechbrain_csv_are_the_samples_that_it_reads(side):
    place = side("speechbrain")
    theirs = np.load(place / "rows.npz")
    featkit.extract_fbank(place / "rows.csv", "out.ark")
    ours = table_of("out.ark")
    assert list(ours) == list(theirs)
    for line in (place / "rows.csv").read_text().splitlines()[1:]:
        key, path, first, stop = line.split(",")
        rate = int(Path(path).stem.split("-")[1])
        samples, _ = featkit.load_audio(path, start=int(first) / rate, end=int(stop) / rate)
        np.testing.assert_array_equal(samples, theirs[key])
        assert_as_good(ours[key], featkit.fbank(theirs[key], rate), largest=1e-3)


@pytest.mark.parametrize("name", [*NEMO, "espnet", "funasr", "wenet", "whisper", "speechbrain"])
def test_the_example_of_the_docs_gets_what_the_toolkit_does(side, name):
    found = np.load(side(name) / "example.npz")
    assert_close(found["ours"], found["theirs"])


def test_the_docs_name_the_versions_that_are_installed():
    pages = {"fairseq": "corpora.md", "torchcodec": "hugging-face.md"}
    for path in (ROOT / "tests/toolkits/packages").iterdir():
        page = (ROOT / "docs" / pages.get(path.stem, "front-ends.md")).read_text()
        toolkits = path.read_text().split("\n\n")[0]
        versions = re.findall("==(.*)", toolkits)
        assert versions and all(f" {version}" in page for version in versions)
