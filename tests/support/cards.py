"""Stand-ins for GPUs. The choice among them is real, and their work is done on the CPU."""

import types
import uuid

import torch

from featkit._engines.cuda import devices, staging
from featkit._frontend import backends


class Card(staging.StagedBackend):
    def __init__(self, device, backend):
        super().__init__(torch.device("cpu"), backend)
        self.device = str(device)


def pretend(count, patch=setattr, machine=None):
    """Processes that name the same `machine` see the same cards, and any job repays one."""

    def properties(number):
        return types.SimpleNamespace(uuid=f"{name}-{number}")

    name = machine or uuid.uuid4().hex
    patch(devices, "why_no_cuda", lambda number: "" if number < count else "it is gone")
    patch(devices, "StagedBackend", Card)
    patch(torch.cuda, "device_count", lambda: count)
    patch(torch.cuda, "get_device_properties", properties)
    if machine:
        patch(backends, "_sees_nvidia_driver", lambda: True)
        patch(backends, "_GPU_START_SECONDS", 0)
