import os
from pathlib import Path

import pytest

from featkit._job.pool import usable_cores
from tests.support.files import write

V1 = "4:cpu,cpuacct:/docker/a/b\n3:memory:/other\n", "cgroup cgroup rw,cpu,cpuacct"
V2 = "0::/docker/a/b\n", "cgroup2 cgroup2 rw"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("version", "root", "files", "cores"),
    [
        (V2, "/", {"docker/a/b/cpu.max": "250000 100000"}, 3),
        (V2, "/", {"docker/a/b/cpu.max": "max 100000", "docker/cpu.max": "400000 100000"}, 4),
        (V2, "/", {"docker/a/b/cpu.max": "max 100000", "docker/c/cpu.max": "1 100000"}, 64),
        (V2, "/docker/a/b", {"cpu.max": "50000 100000"}, 1),
        (V1, "/", v1("docker/a/b", -1) | v1("docker/a", 600000) | v1("docker", 800000), 6),
        (V1, "/docker/a/b", v1(".", 200000), 2),
        (V1, "/", v1("docker/a/b", 10**7), 64),
    ],
)
def test_the_least_quota_of_the_groups_above_counts(monkeypatch, version, root, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    write("cgroup", version[0])
    write(
        "mountinfo",
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:2 {root} top rw shared:9 - {version[1]}",
    )
    for name, text in files.items():
        Path("top", name).parent.mkdir(parents=True, exist_ok=True)
        write(f"top/{name}", f"{text}\n")
    assert usable_cores(".") == cores
    assert usable_cores("nowhere") == 64
