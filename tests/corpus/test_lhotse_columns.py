"""Cuts that are parsed by columns, beside the same cuts parsed one by one, and beside lhotse."""

import copy
import json
import random

import pytest

import featkit
from featkit._corpus.lists import AnnotationRequest, CorpusLists
from featkit._corpus.manifests import lhotse_columns
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import parse_rspecifier
from featkit._io.text import InputProblems
from featkit._options.job import ManifestOptions
from featkit._tables.access import TableAccess
from featkit._tables.formats.base import ReadPolicy
from featkit.training import AudioDataset
from tests.support.corpora import cut_of, json_lines
from tests.support.files import write

SPEED = [{"name": "Speed", "kwargs": {"factor": 1.1}}]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, -0.0, 0.50003125, 1e15, 10**400, float("nan"), float("inf")),
    *("", " ", "1", "a b", " x.wav ", "cat x |", "a\0", "\u00a0", "$root/x.wav", "MonoCut", "url"),
    *([], [0], [1], [0, 1], [False], [{}], {}, {"a": 1}, SPEED),
]


def listed(name, **options):
    """The utterances and the problems, in the order in which they are found."""
    found = []
    problems = InputProblems(lambda message, _: found.append(message))
    with ChildProcesses() as children:
        access = TableAccess(ReadPolicy(), Inputs(children), problems)
        wanted = AnnotationRequest(notes=True)
        lists = CorpusLists(
            parse_rspecifier(name), None, access, ManifestOptions(**options), wanted
        )
        try:
            return [ascii(utterance) for utterance in lists], found
        except featkit.DataError as error:
            return error.message, found


def listed_singly(monkeypatch, name, **options):
    with monkeypatch.context() as patch:
        patch.setattr(lhotse_columns, "_parse_text", lambda *_: None)
        return listed(name, **options)


def fields_within(cut):
    recording = cut["recording"]
    for record in (cut, recording, recording["sources"][0], cut["supervisions"][0]):
        for name in [*record, "transforms", "video", "num_samples", "tracks", "audio"]:
            yield record, name


def test_any_value_in_any_field_gives_the_same_utterances_and_errors(clips, monkeypatch):
    rng = random.Random(0)
    usual = [cut_of(key) for key in clips][:2]
    is_by_columns = []
    for place in range(len(list(fields_within(usual[0])))):
        for value in [KeyError, *rng.sample(ODD_VALUES, 12)]:
            cuts = copy.deepcopy(usual)
            record, name = list(fields_within(cuts[1]))[place]
            if value is KeyError:
                record.pop(name, None)
            else:
                record[name] = value
            write("c.jsonl", text := json_lines(cuts))
            assert listed("c.jsonl") == listed_singly(monkeypatch, "c.jsonl"), (name, value)
            is_by_columns.append(lhotse_columns._parse_text(ManifestOptions(), True, (1, text)))
    assert len(is_by_columns) / 4 < sum(map(bool, is_by_columns)) < len(is_by_columns)


@pytest.mark.parametrize("options", [{}, {"text_column": "id"}, {"audio_root": "clips=moved"}])
def test_a_large_manifest_is_the_same_on_two_cores(clips, monkeypatch, options):
    monkeypatch.setattr(lhotse_columns, "_BLOCKS_ON_ONE_CORE", 1)
    monkeypatch.setattr(lhotse_columns, "usable_cores", lambda: 2)
    # Waiting for the child makes sure that it gets the work.
    monkeypatch.setattr("multiprocessing.connection.Connection.poll", lambda _: True)
    keys = list(clips)
    lines = [
        json.dumps(cut_of(keys[n % 4]) | {"id": f"u{n}", "start": n / 9999}) for n in range(2500)
    ]
    lines[700], lines[1500], lines[2400] = "{oh", lines[3], lines[2400].replace("16000", "5")
    write("c.jsonl", "\n".join(lines))
    utterances, problems = listed("c.jsonl", **options)
    assert (utterances, problems) == listed_singly(monkeypatch, "c.jsonl", **options)
    assert len(utterances) == 2497
    assert [problem.split(": ")[0] for problem in problems] == [
        f"c.jsonl:{line}" for line in (701, 1501, 2401)
    ]


@pytest.mark.parametrize(("jobs", "children"), [(1, 0), (2, 1)])
def test_one_job_means_one_core(clips, monkeypatch, jobs, children):
    calls = []
    monkeypatch.setattr(lhotse_columns, "_BLOCKS_ON_ONE_CORE", 1)
    monkeypatch.setattr(lhotse_columns, "usable_cores", lambda: 2)
    monkeypatch.setattr(
        "featkit._io.second_core.map_on_second_core", lambda *x: calls.append(x) or ()
    )
    featkit.extract_fbank(write("c.jsonl", json_lines(map(cut_of, clips))), "out.ark", jobs=jobs)
    assert len(calls) == children


def test_a_dataset_keeps_the_checksum_that_stored_loader_states_have(clips):
    cuts = [cut_of(key) | {"start": n / 7} for n, key in enumerate(clips)]
    dataset = AudioDataset(write("c.jsonl", json_lines(cuts)), featkit.FrontEnd("lhotse"))
    assert dataset._fingerprint() == 633677971  # as commit 36994d7 gives it
