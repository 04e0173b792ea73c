"""Build the Triton kernel for a GPU that need not be there, and print what it uses, as JSON.

`python -m tests.support.cross_compile CAPABILITY OPTIONS_JSON`, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from featkit._features.gpu import triton_engine
from featkit._features.gpu.ragged import Ragged
from featkit._features.gpu.triton_kernel import fbank_kernel
from featkit._features.plan import make_plan
from featkit._features.presets import feature_options

POINTERS = {torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64", torch.float32: "*fp32"}


def build(capability, rate=16000, dtype="int16", kind="fbank", preset="featkit", **options):
    plan = make_plan(feature_options(kind, preset, options), rate)
    engine = triton_engine.TritonEngine(plan, "cpu")
    one = torch.ones(1, dtype=torch.int64)
    batch = Ragged.of_rows(torch.zeros((1, 9), dtype=getattr(torch, dtype)), one, one, 1)
    arguments = engine.arguments(batch)
    constants = {name: value for name, value in arguments.items() if name.isupper()}

    def type_of(name):
        if name in constants:
            return "constexpr"
        value = arguments[name]
        return (
            POINTERS[value.dtype]
            if torch.is_tensor(value)
            else {int: "i32", float: "fp32"}[type(value)]
        )

    signature = {name: type_of(name) for name in fbank_kernel.arg_names}
    source = triton.compiler.ASTSource(fbank_kernel, signature, constants)
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, {"num_warps": triton_engine.WARPS})


def resources(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    found = {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")}
    return found | {
        "shared": kernel.metadata.shared,
        "stores": kernel.asm["ttir"].count("tt.store"),
    }


if __name__ == "__main__":
    print(json.dumps([resources(build(int(sys.argv[1]), **o)) for o in json.loads(sys.argv[2])]))
