"""Seeds and checks for the parsers of text: lists, configs and a loader's state."""

import itertools
import json

import numpy as np

from featkit._audio.segments import SEGMENT_FORM, read_segments
from featkit._corpus.lists import AnnotationRequest, CorpusLists
from featkit._corpus.side_lists import CAPTION_FORM, VtlnWarps, read_captions
from featkit._frontend.resolver import FrontEndOptions
from featkit._frontend.steps.parsing import parse_steps
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import parse_rspecifier
from featkit._io.text import InputProblems, KeyedList
from featkit._options.job import SEGMENT_ROUNDINGS, ManifestOptions
from featkit._tables.access import TableAccess
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.frame_times import SLICING_RULES, RowSelector, find_frame_rate
from featkit._tables.lists import SpeakerMap
from featkit._tables.stored import LoadedArray
from featkit._tables.vocabulary import TokenScheme, Vocabulary
from featkit.training import BatchSampler
from featkit.training._loaders.base import Loader
from featkit.training._loaders.map_style import _TaskSampler
from featkit.training._loaders.schedules import PlannedSchedule
from tests.support.files import wav_bytes, write

_LIST = "frame_shift"  # the one list that is found by its name


def _wav_scp(inputs):
    corpus = CorpusLists(
        parse_rspecifier(f"scp:{_LIST}"),
        None,
        TableAccess(ReadPolicy(), inputs, InputProblems()),
        ManifestOptions(),
        AnnotationRequest(),
    )
    list(corpus.located(corpus.chunks(), lambda key, error: None))


def _frames(count):
    return LoadedArray(np.zeros((count, 1), np.float32), "npy")


def _segments(inputs):
    rate = find_frame_rate(100, None, "", inputs)
    for segment in itertools.chain(
        *read_segments(KeyedList(_LIST, SEGMENT_FORM, inputs, InputProblems()))
    ):
        for rounding in SEGMENT_ROUNDINGS:
            first, stop = segment.samples(16000, 48000, rounding)
            assert 0 <= first <= stop <= 48000
        for rule in SLICING_RULES:
            rows = RowSelector(rule, rate, 25, snip_edges=True).rows(segment, _frames(300))
            assert not rows or 0 <= rows.start < rows.stop <= 300


def _captions(inputs):
    cutting = RowSelector("captions", find_frame_rate(5, None, "", inputs), 0, snip_edges=False)
    for segment, _ in read_captions(KeyedList(_LIST, CAPTION_FORM, inputs, InputProblems())):
        assert set(cutting.rows(segment, _frames(15))) <= set(range(15))


def _vocabulary(inputs):
    vocabulary = Vocabulary.read(_LIST, TokenScheme(), inputs)
    vocabulary.encode("a b")
    vocabulary.as_file()


def _warps(inputs):
    VtlnWarps(_LIST, SpeakerMap(_LIST, inputs, InputProblems()), inputs, InputProblems()).factor(
        "a"
    )


def _config(inputs):
    FrontEndOptions("fbank", config=_LIST).resolve(inputs).as_config()


_LISTS = [
    (_wav_scp, "\ufeffa a.wav\r\n\nb\ta.wav:3\nc gone.wav\nd cat a.wav |"),
    (_segments, "a r 0 1.5\nb r .5e1 -1 1\n"),
    (_captions, "r\t0.1\t2\tone two\nr\t1\t9\n"),
    (_vocabulary, "<s> 0\n</s> 1\n\n<unk>\na 7\n"),
    (_warps, "a 1\n1 0.9\n"),
    (lambda inputs: find_frame_rate(None, None, ".", inputs), "0.01\n"),
    (_config, "--num-mel-bins=23 # a\n--use-energy\n--window-type=hamming\n# featkit: --seed=3\n"),
    (_config, "--sample-frequency=8000\n--frame-length=20\n--high-freq=-200\n--vtln-warp=0.9\n"),
    (_config, "--frame-shift=10\n--low-freq=20\n--dither=0.5\n--write-utt2dur=ark,t:a\n"),
]


def list_seeds():
    write("a.wav", wav_bytes(range(9)))
    return [bytes([number]) + text.encode() for number, (_, text) in enumerate(_LISTS)]


def parse_list(data):
    """The first byte chooses the kind of list."""
    write(_LIST, data[1:])
    _LISTS[sum(data[:1]) % len(_LISTS)][0](Inputs(ChildProcesses()))


class _Indices(Loader):
    """A loader of indices alone, which spares the fuzzer torch."""

    def _identity(self):
        return ["five", 2]

    def _open_batches(self):
        tasks = _TaskSampler(
            PlannedSchedule(BatchSampler(range(5), 2, shuffle=True)), self._nominal_epoch
        )
        tasks.start = self._progress
        return ((task.lap, task.offset, task.indices) for task in tasks)


def state_seeds():
    loader = _Indices(None, 2)
    for _ in range(3):
        yield from (json.dumps(loader.state_dict()).encode() for _ in loader)


def parse_state(data):
    try:
        state = json.loads(data)
    except (ValueError, RecursionError):
        return
    for nominal_epoch in (None, 2):
        loader = _Indices(None, nominal_epoch)
        loader.load_state_dict(state)
        assert len(list(itertools.islice(loader, 4))) <= (nominal_epoch or 3)
        assert loader.epoch > 0 and loader.drained


def step_seeds():
    return [
        b"add-deltas --delta-order=1 --truncate=2",
        b"apply-cmvn --norm-vars --skip-dims=0:1 [10,20,5;100,200,0]",
        b"transform-feats '[1,2;3,4e-2]'",
        b"select-feats 1-0,1",
        b"subsample-feats --n=-2",
        b"select-voiced-frames --vad_frames_context=2 --verbose=1",
    ]


def parse_step(data):
    """What is accepted must read the same from the text that a record has of it."""
    [step] = parse_steps([data.decode(errors="surrogateescape").strip() or "add-deltas"])
    assert parse_steps([str(step)]) == (step,)
    step.columns(2)
