"""Audio under the loader, and workers that last."""

import itertools
import json
import os
import signal

import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

import featkit
from featkit.training import AudioDataset, FeatureDataset, SpecAugment, make_loader
from tests.support.files import ROOT, refused, write

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")


def shaken(samples, rate):
    return samples + 1e-3 * torch.rand(len(samples)).numpy()


def everything(**options):
    usual = {"speed": (0.9, 1, 1.1), "gain": (-6, 6), "noise": "long", "reverb": "rirs"}
    usual |= {"transform": shaken, "augmentor": SpecAugment(time_warp=5), "mixup_epochs": 1}
    usual |= {"weights": (1, 3), "payload": "both", "then": "add-deltas", "skip_bad": 1}
    return AudioDataset(["wav.scp", "more.scp"], featkit.FrontEnd(dither=1), **usual | options)


def run_to_epoch(loader, epochs):
    seen = []
    while loader.epoch < epochs:
        for batch in loader:
            own = [batch, *([batch["mixup"]] if "mixup" in batch else [])]
            facts = [
                hash(x[name].data.numpy().tobytes()) for x in own for name in ("feats", "samples")
            ]
            seen.append(((loader.epoch, batch["key"], facts), json.dumps(loader.state_dict())))
    return seen


@pytest.fixture
def corpus(clips, noise):
    write("more.scp", "".join(f"more-{key} clips/{key}.wav\n" for key in clips) + "gone gone.wav\n")


@pytest.mark.parametrize(
    ("options", "batches"),
    [({}, {"max_frames": 600}), ({"crop": 0.7}, {"batch_size": 4, "looped_nominal_epoch": 2})],
    ids=["bucketed", "cropped"],
)
def test_resuming_is_exact_with_every_augmentation_and_any_workers(corpus, options, batches):
    def loader(workers):
        return make_loader(everything(**options), shuffle=True, num_workers=workers, **batches)

    unbroken = run_to_epoch(loader(2), 2)
    served = [batch for batch, _ in unbroken]
    assert len({str(facts) for *_, facts in served}) == len(served)
    for stop, (_, state) in enumerate(unbroken, 1):
        (resumed := loader({1: 3, 3: 1}.get(stop, 0))).load_state_dict(json.loads(state))
        assert [batch for batch, _ in run_to_epoch(resumed, 2)] == served[stop:]


@pytest.mark.slow
def test_spawned_workers_give_the_same_audio(corpus):
    spawned = make_loader(everything(), 5, num_workers=1, multiprocessing_context="spawn")
    assert run_to_epoch(spawned, 2) == run_to_epoch(make_loader(everything(), 5), 2)


@pytest.mark.parametrize(
    "change", [{"snr": 3}, {"noise": "short"}, {"weights": (3, 1)}, {"speed": 1.1}], ids=str
)
def test_a_state_from_other_augmentation_is_refused(corpus, change):
    with pytest.raises(ValueError, match="other data"):
        make_loader(everything(**change), 4).load_state_dict(
            make_loader(everything(), 4).state_dict()
        )


def test_a_stored_state_of_audio_goes_on_with_the_same_draws(clips):
    dataset = AudioDataset("wav.scp", featkit.FrontEnd(), speed=(0.5, 1, 2))
    stored = json.loads((ROOT / "tests/data/loader-state-audio.json").read_text())
    (loader := make_loader(dataset, 1)).load_state_dict(stored["state"])
    assert [int(batch["feats"].lengths) for batch in loader] == stored["frames_to_come"]


def test_speeds_follow_the_plan_also_in_nominal_epochs(clips):
    dataset = AudioDataset("wav.scp", featkit.FrontEnd(), speed=(0.5, 2))
    loader = make_loader(dataset, max_frames=400, shuffle=True, looped_nominal_epoch=30)
    assert max(batch["feats"].data[..., 0].numel() for batch in loader) <= 400


def test_ranks_get_equally_many_batches_and_count_what_their_workers_skip(clips):
    os.truncate("clips/spk1-utt2.wav", 9000)
    front, shares, skipped = featkit.FrontEnd(), [], []
    for rank in range(2):
        dataset = AudioDataset("wav.scp", front, skip_bad=1)
        loader = make_loader(dataset, 1, rank=rank, world_size=2, num_workers=1)
        shares.append([key for batch in loader for key in batch["key"]])
        skipped.append(list(dataset.skipped))
    assert shares == [["spk1-utt1", "spk2-utt1"], ["spk2-utt1", "spk2-utt2"]]
    assert skipped == [[], ["spk1-utt2"]]
    assert "spk1-utt2" in refused(list, make_loader(AudioDataset("wav.scp", front), num_workers=1))


def test_a_slice_that_is_kept_of_a_batch_stays_as_it_was(clips):
    dataset = AudioDataset("wav.scp", featkit.FrontEnd(), gain=(-9, 9))
    options = {"num_workers": 1, "persistent_workers": True}
    kept, expected = (
        [batch["feats"].data[1] for batch in itertools.islice(loader, 0, None, 3)]
        for loader in (make_loader(dataset, 2, looped_nominal_epoch=24, **x) for x in (options, {}))
    )
    assert len(kept) == 8 and all(map(torch.equal, kept, expected))


def test_a_subclass_keeps_its_own_items(table):
    class Pairs(FeatureDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["feats"], index

    assert [
        batch[1].tolist() for batch in make_loader(Pairs("pack", limit=3), 2, num_workers=1)
    ] == [[0, 1], [2]]


class Telling(IterableDataset):
    epoch = share = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield self.epoch, self.share, get_worker_info().seed, os.getpid()


def share_out(number):
    info = get_worker_info()
    assert isinstance(info.dataset, Telling)
    info.dataset.share = number


def test_persistent_workers_get_each_epoch_and_a_new_seed():
    loader = make_loader(
        Telling(), num_workers=2, persistent_workers=True, worker_init_fn=share_out
    )
    epochs, shares, seeds, processes = zip(*loader, *loader, *loader, strict=True)
    assert (epochs, shares) == ((0, 0, 1, 1, 2, 2), (0, 1) * 3)
    assert (len(set(seeds)), len(set(processes))) == (6, 2)
    loader.reset()
    assert [told[:3] for told in loader] == [(0, 0, seeds[0]), (0, 1, seeds[1])]


def test_the_epoch_reaches_the_parts_of_a_chain():
    loader = make_loader(ChainDataset([Telling(), Telling()]), num_workers=1)
    assert [told[0] for _ in range(2) for told in loader] == [0, 0, 1, 1]


class Dying:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        if index == 1 and not os.path.exists("died"):
            write("died", "")
            os.kill(os.getpid(), signal.SIGKILL)
        return index


def test_after_a_persistent_worker_has_died_the_epoch_goes_on_with_a_new_one():
    loader = make_loader(Dying(), collate_fn=list, num_workers=1, persistent_workers=True)
    served = []
    with pytest.raises(RuntimeError, match="worker"):
        served.extend(loader)
    assert [*served, *loader] == [[0], [1], [2]]


def test_a_worker_that_failed_to_start_is_not_used():
    loader = make_loader(
        range(3), collate_fn=list, num_workers=1, persistent_workers=True, worker_init_fn=share_out
    )
    for _ in range(2):
        with pytest.raises(AssertionError):
            list(loader)


def test_stop_iteration_in_a_collate_does_not_end_an_iterables_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(make_loader(Telling(), collate_fn=lambda _: next(iter(())), num_workers=1))
