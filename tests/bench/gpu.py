"""The benchmarks of the CUDA path, as a table for docs/gpu.md. `make gpu-check` runs this.

The audio is the committed clips, repeated. `--rehearse` runs every step on the CPU at a tiny size,
to test this file; its figures mean nothing.
"""

import argparse
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import featkit
from featkit._engines.plan import EngineInput
from featkit._frontend.backends import choose_backend
from featkit._frontend.kinds import FbankOptions
from featkit._frontend.plan import make_plan
from featkit._job.pool import Pool, usable_cores
from tests.bench.measure import HEADER, Contestant, Row, at_most, check_agreement, faster, race
from tests.support.definitions import assert_as_good
from tests.support.files import CLIPS, ROOT, clip_samples, wav_bytes
from tests.support.tolerance import assert_close

RATE = 16000


def median_seconds(work, rounds):
    times = []
    for _ in range(1 + rounds):  # The first compiles, checks itself and fills the pools.
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def real_time(work, hours, seconds, target):
    speed = hours * 3600 / seconds
    result = f"{speed:,.0f} times real time"
    return Row(work, "", f"{seconds * 1e3:.1f} ms", "", result, f"{target:,}", speed >= target)


def utterances(hours):
    speech = np.concatenate([clip_samples(path) for path in sorted(CLIPS.iterdir())])
    speech, rng, left = np.resize(speech, 60 * RATE), np.random.default_rng(0), hours * 3600 * RATE
    while left > 0:
        length = int(rng.uniform(2, 22) * RATE)
        yield speech[rng.integers(len(speech) - length) :][:length].copy()
        left -= length


def on_the_device(device, hours):
    width = 12 * RATE
    rows = np.resize(np.concatenate(list(utterances(hours))), (int(hours * 300) or 1, width))
    samples = torch.tensor(rows, device=device)
    lengths = torch.full((len(rows),), width, device=device)
    for backend in ("triton", "torch"):

        def work(backend=backend):
            return featkit.fbank(samples, lengths=lengths, backend=backend)[0]

        assert_close(work()[-1].cpu().numpy(), featkit.fbank(rows[-1]))
        seconds = median_seconds(work, 9 if device == "cuda" else 1)
        yield real_time(f"on the GPU, {backend}", rows.size / RATE / 3600, seconds, 2_000_000)


def whispers_module(device, hours):
    rows = np.resize(np.concatenate(list(utterances(hours))), (int(hours * 120) or 1, 30 * RATE))
    front, samples = featkit.FrontEnd("whisper"), torch.tensor(rows, device=device) / 32768
    module = front.module().to(device)
    assert_as_good(module(samples)[-1].cpu(), front(rows[-1]))
    seconds = median_seconds(lambda: module(samples), 9 if device == "cuda" else 1)
    yield real_time("on the GPU, Whisper's `module()`", len(rows) / 120, seconds, 2_000_000)


def host_to_host(device, hours):
    plan, jobs = make_plan(FbankOptions(), RATE), usable_cores()
    clips = [
        EngineInput("", samples, plan, plan.frame_count(len(samples)))
        for samples in utterances(hours)
    ]

    def timed(name):
        backend, spare = choose_backend(device, name, plan.options, lambda: 0, jobs), []

        def compute(batch):
            try:
                arena = spare.pop()
            except IndexError:
                arena = backend.new_arena()
            return backend.compute(batch, arena), arena

        def work():
            for matrices, arena in pool.map(compute, batches):
                last[:] = matrices[-1:]
                arena.clear()
                spare.append(arena)

        batches, weight, pool, last = [[]], 0, Pool(jobs), []
        for clip in clips:
            if weight >= backend.batch_bytes:
                batches, weight = [*batches, []], 0
            batches[-1].append(clip)
            weight += clip.samples.nbytes
        seconds = median_seconds(work, 3 if device == "cuda" else 1)
        assert backend.name == name
        assert_close(last[0], featkit.fbank(clips[-1].samples))
        return seconds

    ours, theirs = timed("triton"), timed("torchaudio")
    yield real_time(f"host to host, {jobs} threads", hours, ours, 500_000)
    yield faster("the same", "torchaudio on this card", ours, theirs, 20)


def whole_command(device, hours, storage):
    with tempfile.TemporaryDirectory(dir=storage) as folder:
        paths = []
        for number, samples in enumerate(utterances(min(hours, 2))):
            paths.append(Path(folder, f"{number}.wav"))
            paths[-1].write_bytes(wav_bytes(samples))
        flags = {name: [f"--device={name}"] for name in ("auto", "cpu", "cuda")}
        if device == "cpu":
            flags["cuda"] = ["--device=cpu", "--backend=torch"]
        for size in (hours / 50, hours):
            wav_scp = Path(folder, "wav.scp")
            count = max(1, round(len(paths) * size / min(hours, 2)))
            wav_scp.write_text("".join(f"utt{i} {paths[i % len(paths)]}\n" for i in range(count)))
            runs = {
                name: Contestant(
                    Path(folder, name),
                    [
                        sys.executable,
                        "-m",
                        "featkit",
                        "fbank",
                        *flag,
                        wav_scp,
                        "out.ark",
                        "out.scp",
                    ],
                    env={"PYTHONPATH": str(ROOT / "src")},
                )
                for name, flag in flags.items()
            }
            with race(3 if device == "cuda" else 1, *runs.values()):
                check_agreement(runs["cuda"], runs["cpu"])
            best, other = sorted(("cpu", "cuda"), key=lambda name: runs[name].seconds)
            beside = f"{best} ({other} took {runs[other].seconds:.2f} s)"
            work = f"the command on {size:g} h, `--device auto`"
            yield at_most(work, beside, runs["auto"].seconds, runs[best].seconds, 1.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--storage", default="/dev/shm", help="needs 8 GB")
    arguments = parser.parse_args()
    device, scale = ("cpu", 0.0005) if arguments.rehearse else ("cuda", 1)
    card = "A rehearsal on the CPU" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"{card}, {usable_cores()} cores; Python {platform.python_version()}, ", end="")
    print(f"torch {torch.__version__}\n\n{HEADER}")
    for rows in (
        on_the_device(device, 5 * scale),
        whispers_module(device, 2 * scale),
        host_to_host(device, 10 * scale),
        whole_command(device, 20 * scale, arguments.storage),
    ):
        for row in rows:
            print(row, flush=True)


if __name__ == "__main__":
    main()
