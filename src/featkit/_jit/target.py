"""The processor that kernels are compiled for."""

import functools
import importlib
import os
from typing import Any, NamedTuple

from featkit._errors import UsageError

QUAD = 4  # words in 128 bits. Data moves between rows and lanes in such pieces.


def llvm_binding() -> Any:
    """LLVM, which takes a tenth of a second to load, and which many runs never need."""
    return importlib.import_module("llvmlite.binding")


class CpuTarget(NamedTuple):
    cpu: str
    features: str
    lanes: int  # float32 values in one vector register

    def machine(self) -> Any:
        llvm = llvm_binding()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=self.cpu, features=self.features, opt=2, reloc="pic", codemodel="small", jit=True
        )


# Each baseline with the feature that a processor needs to run it.
BASELINES = {
    "generic": (CpuTarget("generic", "", 4), None),
    "avx2": (CpuTarget("x86-64-v3", "", 8), "avx2"),
    "avx512": (CpuTarget("x86-64-v4", "", 16), "avx512vl"),
}


@functools.cache
def current_target() -> CpuTarget:
    """This processor, or the baseline that FEATKIT_CPU names."""
    features = llvm_binding().get_host_cpu_features()
    name = os.environ.get("FEATKIT_CPU")
    if not name:
        lanes = 16 if features.get("avx512f") else 8 if features.get("avx2") else 4
        return CpuTarget(llvm_binding().get_host_cpu_name(), features.flatten(), lanes)
    usable = {
        key: target for key, (target, need) in BASELINES.items() if not need or features.get(need)
    }
    if name not in usable:
        raise UsageError(
            f"FEATKIT_CPU={name} is not something that this processor runs",
            f"Unset it, or use one of: {', '.join(usable)}.",
        )
    return usable[name]
