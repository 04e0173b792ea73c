"""The processor that kernels are compiled for.

By default that is the very processor at hand. FEATKIT_CPU names a baseline instead, so that unlike
machines run the same code and write the same bytes.
"""

import functools
import importlib
import os
from typing import Any, NamedTuple

from featkit._errors import UsageError

QUAD = 4  # 32-bit words in 128 bits. Data moves between rows and vector lanes in such pieces.


def llvm_binding() -> Any:
    """The module `llvmlite.binding`. It takes 0.1 s to load, and many runs never need it."""
    return importlib.import_module("llvmlite.binding")


class CpuTarget(NamedTuple):
    cpu: str  # LLVM's name for it
    features: str  # in LLVM's form: "+avx2,-avx512f"
    lanes: int  # float32 values in one vector register

    def machine(self) -> Any:
        """A new LLVM TargetMachine, which emits code for this processor."""
        llvm = llvm_binding()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=self.cpu, features=self.features, opt=2, reloc="pic", codemodel="small", jit=True
        )


# The values of FEATKIT_CPU: each baseline, and the feature that a processor needs to run it.
BASELINES = {
    "generic": (CpuTarget("generic", "", 4), None),
    "avx2": (CpuTarget("x86-64-v3", "", 8), "avx2"),
    "avx512": (CpuTarget("x86-64-v4", "", 16), "avx512vl"),
}


@functools.cache
def current_target() -> CpuTarget:
    """This processor, or the baseline that FEATKIT_CPU names."""
    llvm = llvm_binding()
    host_features = llvm.get_host_cpu_features()
    chosen = os.environ.get("FEATKIT_CPU")
    if not chosen:
        if host_features.get("avx512f"):
            lanes = 16
        elif host_features.get("avx2"):
            lanes = 8
        else:
            lanes = 4
        return CpuTarget(llvm.get_host_cpu_name(), host_features.flatten(), lanes)

    runnable = {
        name: target
        for name, (target, needed_feature) in BASELINES.items()
        if needed_feature is None or host_features.get(needed_feature)
    }
    if chosen not in runnable:
        raise UsageError(
            f"FEATKIT_CPU={chosen} is not something that this processor runs",
            f"Unset it, or use one of: {', '.join(runnable)}.",
        )
    return runnable[chosen]
