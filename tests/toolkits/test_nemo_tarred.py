"""A tarred corpus, beside both of NeMo's readers of it.

NeMo's converter is a script in its repository, and is in none of its packages. So the corpus is
laid out here as that script does it, and NeMo's readers show that they take it for one.
"""

import io
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.corpora import json_lines, tar_bytes
from tests.support.files import ROOT, write
from tests.support.oracles import folder, need
from tests.toolkits.conftest import OFFLINE

pytestmark = pytest.mark.slow
# For each shard: which clip, its offset and its duration. Both loaders put these on one sample.
CUTS = [
    [(0, 0.5, 0.25), (1, None, None), (0, 0.0, 0.375), (0, 0.875, 0.5)],
    [(0, 0.25, 0.5), (2, 0.125, 0.75), (3, None, None), (2, 0.0, 0.5)],
]


def write_corpus(place, clips, shards, *, has_sub_names):
    """The classic loader knows no -sub1, and has the member's own name in each of its rows."""
    os.makedirs(f"{place}/sharded_manifests")
    recordings, rows = list(clips.values()), []
    for shard, cuts in enumerate(shards):
        members, uses = {}, Counter()
        for clip, offset, duration in cuts:
            soundfile.write(data := io.BytesIO(), recordings[clip], 16000, format="flac")
            members[f"_d_clip{clip}.flac"] = data.getvalue()
            sub = f"-sub{uses[clip]}" if uses[clip] and has_sub_names else ""
            uses[clip] += 1
            row = {"audio_filepath": f"_d_clip{clip}{sub}.flac", "text": f"row {len(rows)}"}
            row |= {"duration": duration or len(recordings[clip]) / 16000, "shard_id": shard}
            rows.append(row if offset is None else row | {"offset": offset})
        write(f"{place}/audio_{shard}.tar", tar_bytes(members))
        write(f"{place}/sharded_manifests/manifest_{shard}.json", json_lines(rows[-len(cuts) :]))
    write(f"{place}/tarred_audio_manifest.json", json_lines(rows))


def test_the_samples_and_texts_are_those_of_nemos_readers(clips):
    need("torch"), need("librosa"), need("lhotse"), need("webdataset")
    packages = folder("FEATKIT_TOOLKITS") / "current"
    write_corpus("tarred", clips, CUTS, has_sub_names=True)
    # The classic loader also takes no notice of shard_id, so a recording must be in one shard.
    write_corpus("classic", clips, [CUTS[0], CUTS[1][1:]], has_sub_names=False)
    variables = {"PYTHONPATH": str(packages), "UNDECLARED_PACKAGES": ""}
    side = ROOT / "tests/toolkits/sides/of_nemo_tarred.py"
    result = subprocess.run(
        [sys.executable, side],
        env=os.environ | OFFLINE | variables,
        capture_output=True,
        timeout=900,
    )
    assert not result.returncode, result.stderr.decode()[-4000:]
    for results, audio in [
        ("whole", "tarred/tarred_audio_manifest.json"),
        ("sharded", "tarred/audio__OP_0..1_CL_.tar"),
        ("sharded", "tarred"),
        ("classic", "classic"),
    ]:
        theirs = np.load(f"{results}.npz")
        ours = {x.text: x.load()[0] for x in featkit.open_corpus(audio)}
        assert sorted(ours) == sorted(theirs) and len(ours) >= 7
        for text, samples in ours.items():
            np.testing.assert_array_equal(samples, theirs[text])
