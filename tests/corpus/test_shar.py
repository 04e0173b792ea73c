"""lhotse Shar as AUDIO, written and read by lhotse itself."""

import gzip
import os
import shutil
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile

import featkit
from featkit.training import AudioDataset
from tests.support.corpora import with_lists
from tests.support.files import assert_same, extract, refusal, table_of, write
from tests.support.oracles import need

pytestmark = pytest.mark.filterwarnings("ignore")


def cuts_of(clips):
    """A whole recording, a stretch, a faster one, and the right channel of two."""
    keys = list(clips)
    soundfile.write("stereo.wav", np.stack([clips[key][:16000] for key in keys[:2]], 1), 16000)
    whole, part, fast = (lhotse.Recording.from_file(f"clips/{x}.wav").to_cut() for x in keys[:3])
    cuts = [
        whole.with_id("a.1"),
        part.truncate(offset=0.31, duration=0.7).with_id("d/b"),
        fast.perturb_speed(1.1).with_id("c"),
        lhotse.Recording.from_file("stereo.wav").to_cut().with_channels(1).with_id("e"),
    ]
    for cut in cuts:
        cut.supervisions = [
            lhotse.SupervisionSegment(
                f"{cut.id}-{n}",
                cut.recording_id,
                start=0.25 * n,
                duration=0.25,
                channel=cut.channel,
                text=f"wörd {n} of {cut.id}",
                speaker=f"speaker-{cut.id[0]}",
            )
            for n in range(2)
        ]
    return lhotse.CutSet.from_cuts(cuts)


def export(cuts, folder="shar", shard_size=2, **fields):
    os.makedirs(folder)
    cuts.to_shar(folder, fields=fields or {"recording": "flac"}, shard_size=shard_size)


def as_lhotse_reads(folder="shar"):
    """The features, the transcripts and the speakers."""
    cuts = list(lhotse.CutSet.from_shar(in_dir=folder))
    front = featkit.FrontEnd()
    return (
        {cut.id: front(cut.load_audio()[0], cut.sampling_rate) for cut in cuts},
        {cut.id: " ".join(x.text for x in cut.supervisions) for cut in cuts},
        {cut.id: cut.supervisions[0].speaker for cut in cuts},
    )


def assert_as_lhotse(audio, theirs, **options):
    table, *lists = with_lists(audio, **options)
    assert list(table) == list(theirs[0]) and lists == list(theirs[1:])
    for key, features in table.items():
        np.testing.assert_allclose(features, theirs[0][key], atol=1e-3)


def test_the_folder_the_cuts_or_the_tars(clips):
    export(cuts_of(clips))
    theirs = as_lhotse_reads()
    write("list", "shar/cuts.000000.jsonl.gz\nshar/recording.000001.tar\n")
    for audio in (
        "shar",
        "shar/cuts.{000000..000001}.jsonl.gz",
        "shar/cuts.*.jsonl.gz",
        "shar/recording.*.tar",
        "list",
    ):
        assert_as_lhotse(audio, theirs)
    for audio in ("shar/cuts.000001.jsonl.gz", "shar/recording.000001.tar"):
        assert with_lists(audio)[1] == {key: theirs[1][key] for key in "ce"}
    summary = featkit.extract_fbank("shar", "x.ark")
    assert (summary.dialect, summary.other_files) == ("lhotse Shar", ())
    assert featkit.inspect("shar")["utterances"] == 4


@pytest.mark.parametrize("codec", ["wav", "original", "opus", "mp3"])
def test_other_codecs_in_one_shard(clips, codec):
    export(cuts_of(clips), shard_size=None, recording=codec)
    cuts = list(lhotse.CutSet.from_shar(in_dir="shar"))
    ours = {x.key: x.load() for x in featkit.open_corpus("shar")}
    assert list(ours) == [cut.id for cut in cuts]
    for cut in cuts:
        samples, rate = ours[cut.id]
        assert rate == cut.sampling_rate
        np.testing.assert_allclose(samples, cut.load_audio()[0], atol=2e-3)


def test_written_cuts_keep_the_supervisions(clips):
    need("kaldi_native_io")
    export(cuts_of(clips))
    table = extract("shar", write_cuts="out.jsonl.gz", snip_edges=False)
    pairs = zip(lhotse.load_manifest("out.jsonl.gz"), lhotse.CutSet.from_shar(in_dir="shar"))  # noqa: B905
    for ours, theirs in pairs:
        assert (ours.load_features() == table.pop(theirs.id)).all() and not ours.has_recording
        said = [[(x.start, x.text, x.speaker) for x in cut.supervisions] for cut in (ours, theirs)]
        assert said[0] == said[1]
    assert not table


def test_parts_and_a_dataset(clips):
    export(cuts_of(clips))
    table, texts, _ = with_lists("shar")
    for made in (3, 0):
        assert featkit.extract_fbank("shar", "p.JOB.ark", "p.scp", parts=3).parts_made == made
        assert_same(table_of("p.scp"), table)
    items = list(AudioDataset("shar/recording.*.tar", featkit.FrontEnd(), mode="test"))
    assert {item["key"]: item["text"] for item in items} == texts
    assert_same({item["key"]: np.asarray(item["feats"]) for item in items}, table)


def test_the_tars_of_other_fields_are_not_audio(clips):
    cuts = cuts_of(clips)
    for cut in cuts:
        cut.target = lhotse.Recording.from_file("clips/spk1-utt1.wav").to_cut().recording
    export(cuts.subset(first=1), recording="flac", target="wav")
    for audio in ("shar", "shar/*.tar"):
        assert_as_lhotse(audio, as_lhotse_reads())
    os.remove("shar/recording.000000.tar")
    assert "shar is a lhotse Shar with no audio, but target" in refusal("shar")


@pytest.mark.parametrize("name", ["cuts.000001.jsonl.gz", "recording.000001.tar"])
def test_a_missing_or_damaged_half_of_a_shard_is_refused(clips, name):
    export(cuts_of(clips))
    write(path := f"shar/{name}", Path(path).read_bytes()[:100])
    assert "truncated" in (message := refusal("shar", skip_bad="all")) and path in message
    os.remove(path)
    assert f"{path} is missing" in refusal("shar", skip_bad="all")


def test_a_gap_in_the_numbers_is_refused_with_a_hint_that_works(clips):
    export(cuts_of(clips), shard_size=1)
    os.remove("shar/cuts.000001.jsonl.gz"), os.remove("shar/recording.000001.tar")
    said = refusal("shar", skip_bad="all")
    assert "the shard shar/cuts.000001.jsonl.gz is missing" in said
    assert list(extract(said.split("'")[1])) == ["a.1", "c", "e"]


def test_tars_in_another_folder(clips):
    export(cuts_of(clips))
    theirs = as_lhotse_reads()
    shutil.copytree("shar", "texts", ignore=shutil.ignore_patterns("*.tar"))
    for audio in ("texts/cuts.*.jsonl.gz", "texts/cuts.000000.jsonl.gz"):
        assert "--audio-root" in refusal(audio)
    assert_as_lhotse("texts/cuts.*.jsonl.gz", theirs, audio_root="shar")


def test_cuts_that_do_not_fit_their_tar(clips, caplog):
    export(cuts_of(clips))
    first, second = gzip.decompress(
        Path(cuts := "shar/cuts.000000.jsonl.gz").read_bytes()
    ).splitlines()
    write(cuts, gzip.compress(second))
    assert list(extract("shar")) == ["d/b", "c", "e"]
    assert "does not list 1 of the recordings in shar/recording.000000.tar" in caplog.text
    write(cuts, gzip.compress(first.replace(b'"a.1"', b'"z"', 1)))
    assert f"{cuts}:1: z is not in shar/recording.000000.tar" in refusal("shar")
    assert list(extract("shar", skip_bad=1)) == ["c", "e"]


def test_ids_that_repeat_across_folders(clips):
    for split in ("dev", "train"):
        export(cuts_of(clips).subset(first=1), f"all/{split}")
    assert "--key-column path" in refusal("all")
    keys = [f"{split}/recording.000000/a.1" for split in ("dev", "train")]
    for audio in ("all", "all/*/cuts.*.jsonl.gz"):
        assert list(extract(audio, key_column="path")) == keys
