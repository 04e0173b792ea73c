"""Input past each limit of docs/input.md, with far less memory than it would need."""

import gzip
import json
import os
import pickle
import resource
import struct
import tarfile
import zipfile

import numpy as np
import soundfile

from featkit import _limits as limits
from tests.stress.jobs import FEW_JOBS, MANY_JOBS, empty
from tests.stress.processes import Run
from tests.stress.tally import TORN, Tally
from tests.support.corpora import cut_of
from tests.support.files import wav_bytes

MEMORY = 2**29
_ENDLESS = "yes {} | tr -d '\\n' |"
# To pass the real one, each run would write 32 GiB to a temporary file.
_LOWER_COMMAND_LIMIT = "from featkit import _limits as limits; limits.COMMAND_BYTES = 2**30"
# For each kind of manifest, a sound start and a blank line.
_BLANK_AFTER = {
    "scp": (b"a a.wav\n", b"\n"),
    "jsonl": (b'{"wav": "a.wav"}\n', b"\r\n"),
    "json": (b'[{"wav": "a.wav"},', b"\n"),
    "csv": (b"id,wav\na,a.wav\n", b",\n"),
}

# The limit, the arguments before the output, and a part of the message.
CASES = [
    ("LINE_CHARACTERS", ["fbank", "scp:" + _ENDLESS.format("a")], "line is longer"),
    ("LINE_CHARACTERS", ["convert", "scp:" + _ENDLESS.format("a")], "line is longer"),
    ("LINE_CHARACTERS", ["fbank", "--config", _ENDLESS.format("a"), "a.wav"], "line is longer"),
    ("RECORD_CHARACTERS", ["fbank", f"(echo id,wav; {_ENDLESS.format('a')[:-1]}) |"], "is longer"),
    ("BLANK_RUN", ["fbank", "yes '' | gzip -1 |"], "white space in a row"),
    ("BLANK_RUN", ["convert", "scp:yes ' ' |"], "white space in a row"),
    ("BLANK_RUN", ["convert", "ark:yes '' |"], "white space in a row"),
    *(("BLANK_RUN", ["fbank", f"blank.{x}.gz"], "in a row") for x in _BLANK_AFTER),
    ("PROBLEMS", ["fbank", "scp:yes |"], "not read to its end"),
    ("PROBLEMS", ["fbank", 'yes \'{"wav": "a.wav"}\' |'], "not read to its end"),
    ("JSON_DEPTH", ["fbank", "--write-cuts=c.jsonl", "deep.jsonl"], "nested more than 100 deep"),
    ("JSON_DEPTH", ["fbank", "--write-cuts=c.jsonl", "deep.json"], "nested more than 100 deep"),
    ("TRANSFORMS", ["fbank", "changed.jsonl"], "has 5000 transforms"),
    ("TRANSFORMS", ["fbank", "slowed.jsonl"], "Speeds that come to a factor of 100"),
    ("RECORD_CHARACTERS", ["fbank", "--write-text=t", "text.tar.gz"], "the most for a text"),
    ("TAR_TEXT_CHARACTERS", ["fbank", "--write-text=t", "texts.tar.gz"], "wait for their audio"),
    ("TAR_PADDING_BYTES", ["fbank", "cat a.tar /dev/zero |"], "all zeros"),
    ("KEY_BYTES", ["fbank", "key.scp"], "longer than 4096"),
    ("KEY_BYTES", ["convert", "ark:" + _ENDLESS.format("a")], "no key"),
    ("FRAME_SAMPLES", ["fbank", "--frame-length=2049", "a.wav"], "32768"),
    ("MEL_BINS", ["fbank", f"--num-mel-bins={limits.MEL_BINS + 1}", "a.wav"], "2048"),
    ("LOWEST_RATE", ["fbank", "slow.wav"], "sample rate is 99 Hz"),
    ("HIGHEST_RATE", ["fbank", "fast.wav"], "sample rate is 1000001 Hz"),
    ("CHANNELS", ["fbank", "wide.sph"], "1025 channels"),
    ("SAMPLE_PEAK", ["fbank", "loud.wav"], "absurdly large"),
    ("UTTERANCE_FRAMES", ["fbank", "--frame-shift=0.125", "long.wav"], "too long for one matrix"),
    ("MATRIX_BYTES", ["convert", "ark:cat huge.ark /dev/zero |"], "8 GiB"),
    ("MATRIX_BYTES", ["convert", "huge.npz"], "8 GiB"),
    ("COMMAND_BYTES", ["fbank", "endless.scp"], "output is longer than"),
    ("TEXT_VECTOR_BYTES", ["convert", "ark:" + _ENDLESS.format("'1 '")], "no matrix or vector"),
    ("PICKLED_NUMBERS", ["convert", "lists.pkl"], "lists of more than"),
    ("PARTS", ["fbank", f"--parts={limits.PARTS + 1}", "--data-dir=.", "--feat-dir"], "--parts"),
    ("JOBS", ["fbank", f"--jobs={limits.JOBS + 1}", "a.wav"], "--jobs"),
]


def _gzipped(head, filler, mebibytes):
    """Gzip streams may be joined, so gigabytes take no time to make."""
    return gzip.compress(head) + gzip.compress(filler * (2**20 // len(filler))) * mebibytes


def _tar_header(name, size):
    (member := tarfile.TarInfo(name)).size = size
    return member.tobuf()


def _corpora():
    def cut(*transforms):
        (record := cut_of("a"))["recording"]["sources"][0]["source"] = "a.wav"
        record["recording"]["transforms"] = [
            {"name": name, "kwargs": {"factor": factor}} for name, factor in transforms
        ]
        return json.dumps(record).encode()

    deep = cut()[:-1] + b', "custom": ' + b'{"a": ' * 600 + b"1" + b"}" * 601
    audio = wav_bytes(range(490))  # two blocks
    member = _tar_header("a.wav", len(audio)) + audio
    text = _gzipped(b"", b"a", 8)
    texts = (gzip.compress(_tar_header(f"{n}.txt", 2**23)) + text for n in range(256))
    return {
        **{f"blank.{name}.gz": _gzipped(*parts, 4096) for name, parts in _BLANK_AFTER.items()},
        "deep.jsonl": deep,
        "deep.json": b"[" + deep + b"]",
        "changed.jsonl": cut(*[("Volume", 1)] * 5000),
        "slowed.jsonl": cut(*[("Speed", 0.1)] * 8, *[("Speed", 10)] * 8),
        "a.tar": member,
        "text.tar.gz": _gzipped(member + _tar_header("a.txt", 2**32), b"a", 4096),
        "texts.tar.gz": b"".join(texts),
    }


def write_inputs(folder):
    sphere = b"NIST_1A\n 99\nsample_rate -i 8000\nchannel_count -i %d\nend_head\n"
    files = {
        "a.wav": wav_bytes(range(16000)),
        "key.scp": b"k" * (limits.KEY_BYTES + 1) + b" a.wav\n",
        "slow.wav": wav_bytes(range(16000), limits.LOWEST_RATE - 1),
        "fast.wav": wav_bytes(range(16000), limits.HIGHEST_RATE + 1),
        "wide.sph": (sphere % (limits.CHANNELS + 1)).ljust(10**6),
        "long.wav": wav_bytes([], size=0),
        "huge.ark": b"a \0BFM " + struct.pack("<bibi", 4, 2**21 + 1, 4, 2**10),
        "endless.scp": b"a cat a.wav /dev/zero |\n",
        "lists.pkl": pickle.dumps([[0.0] * 2**12] * (limits.PICKLED_NUMBERS // 2**12 + 1)),
    }
    for name, data in (files | _corpora()).items():
        (folder / name).write_bytes(data)
    # It is a hole, and takes no room.
    os.truncate(folder / "long.wav", 44 + 4 * (limits.UTTERANCE_FRAMES + 400))
    soundfile.write(folder / "loud.wav", np.full(800, limits.SAMPLE_PEAK / 30000), 16000, "FLOAT")
    with zipfile.ZipFile(folder / "huge.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", bytes(99))
        archive.getinfo("a.npy").file_size = limits.MATRIX_BYTES + 1


def past_limits(settings):
    work = settings.folder / "work"
    empty(work)
    write_inputs(work)
    inputs = set(work.iterdir())
    tally = Tally("input past a limit")
    few, many = (settings.job_counts(tally.case, counts) for counts in (FEW_JOBS, MANY_JOBS))
    for limit, (name, *arguments), message in settings.some(CASES):
        # Many jobs may run out of memory before they meet the limit, if they say so cleanly.
        for jobs, wanted in [(next(few), message), (next(many), "error: ")]:
            run = Run(
                [name, *(["--device=cpu"] if name == "fbank" else []), *arguments, "out.ark"],
                work,
                jobs=jobs,
                limits={resource.RLIMIT_DATA: MEMORY},
                prelude=_LOWER_COMMAND_LIMIT if limit == "COMMAND_BYTES" else "",
            )
            if run.end(tally, {1, 2}, wanted).status in (1, 2):
                tally.seen["refused" if message in run.said else "refused for another reason"] += 1
            for left in set(work.iterdir()) - inputs:
                tally.fault(TORN, f"{run.label} left {left.name}")
                left.unlink()
            tally.count(run)
    yield tally
