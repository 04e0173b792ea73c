"""Launch the Triton engine on a GPU that is not there, and print what the binaries use, as JSON.

`python -m tests.support.cross_compile CAPABILITY OPTIONS_JSON`, without TRITON_INTERPRET.

Only Triton's driver is a stand-in. So the binary is the one that a card would get, specialised by
the launch itself on the values and the alignment of its arguments.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from featkit._engines.cuda.triton_engine import TritonEngine
from featkit._engines.torch_engine import RaggedBatch
from featkit._frontend.plan import make_plan
from featkit._frontend.presets import feature_options

SHARED_BYTES = 48 * 1024  # that every card gives a program unasked


class Driver:
    """It is its own `utils`. A binary's handle is the binary."""

    def __init__(self, capability):
        self.utils, self.launched, self._target = self, [], GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES}

    def load_binary(self, name, binary, shared, device):
        return name, binary, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, binary, *arguments: self.launched.append(binary)


def batches(dtype):
    """One row, 16 and 17, from aligned memory and not: all that Triton might specialise on."""
    for rows, offset in [(1, 0), (16, 0), (17, 1)]:
        samples, pieces, owners = (
            torch.zeros(offset + size, dtype=kind)[offset:]
            for size, kind in [(9, dtype), (4, torch.int64), (rows, torch.int64)]
        )
        yield RaggedBatch(samples, pieces[None], owners)


def launch(driver, rate=16000, dtype="int16", kind="fbank", preset="featkit", **options):
    engine = TritonEngine(make_plan(feature_options(kind, preset, options), rate), "cpu")
    driver.launched.clear()
    for batch in batches(getattr(torch, dtype)):
        engine(batch)
    return resources(driver.launched[0]) | {"binaries": len(set(driver.launched))}


def resources(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")}


if __name__ == "__main__":
    triton.runtime.driver.set_active(driver := Driver(int(sys.argv[1])))
    print(json.dumps([launch(driver, **options) for options in json.loads(sys.argv[2])]))
