"""The binaries that Triton's launch makes for each generation of card."""

import json
import os
import subprocess
import sys

import pytest

from featkit._frontend.presets import MODEL_PRESETS
from tests.support.backends import need
from tests.support.definitions import rate_of
from tests.support.files import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.only_with("no gpu")]  # A card runs its own.
CASES = [
    {},
    {"rate": 8000, "num_mel_bins": 23, "use_power": False, "use_log_fbank": False},
    {"rate": 48000, "dtype": "float32", "dither": 1, "use_energy": True},
    {"kind": "mfcc", "num_mel_bins": 80, "num_ceps": 80, "use_energy": False},
    {"preset": "whisper", "high_freq": 9000},
]


def check(capability, cases, folder):
    need("triton")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, "-m", "tests.support.cross_compile", str(capability)]
    usages = json.loads(subprocess.check_output([*command, json.dumps(cases)], cwd=ROOT, env=env))
    # With one binary for all batches, the self-check has tried the one that every batch runs.
    assert [usage["binaries"] for usage in usages] == [1] * len(cases)
    # ptxas may put a register or two there to fit one more program on a core, as for sm_100.
    assert max(usage["STACK"] for usage in usages) <= 8


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 100, 120])
def test_each_card_gets_one_binary_that_keeps_no_array_on_the_stack(capability, tmp_path):
    check(capability, CASES, tmp_path)


def test_each_models_preset_gets_one_binary_that_keeps_no_array_on_the_stack(tmp_path):
    check(
        90, [{"preset": x, "rate": rate_of(x), "dtype": "float32"} for x in MODEL_PRESETS], tmp_path
    )
