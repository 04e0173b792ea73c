"""What a case is, and how a few are chosen from a large grid."""

import itertools
import os
import random
import shlex
from collections import Counter
from dataclasses import dataclass, field

COMMANDS = {
    "extract_fbank": "fbank",
    "extract_mfcc": "mfcc",
    "convert": "convert",
    "slice_features": "slice",
    "compute_cmvn": "cmvn",
    "pack": "pack",
}


@dataclass(frozen=True)
class Step:
    action: dict
    # That of the release. Without it, a mistyped case would pass as two equal usage errors.
    status: int = 0
    stdin: str = os.devnull

    def __str__(self):
        if "function" in self.action:
            return "featkit.{function}(*{arguments}, **{options})".format(**self.action)
        redirection = "" if self.stdin == os.devnull else f" < {self.stdin}"
        return shlex.join(["featkit", *self.action["arguments"]]) + redirection


@dataclass(frozen=True)
class Case:
    name: str
    steps: list
    files: dict = field(default_factory=dict)  # text by name, written before the first step

    def lay_out(self, folder, inputs):
        folder.mkdir()
        (folder / "in").symlink_to(inputs)
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def command(line, **settings):
    return Step({"arguments": shlex.split(line)}, **settings)


def call(function, *arguments, status=0, stdin=os.devnull, **options):
    return Step({"function": function, "arguments": arguments, "options": options}, status, stdin)


def job(via, function, *arguments, status=0, stdin=os.devnull, **options):
    """One job, by its command or by its function. Only the second gives the summary in full."""
    if via == "py":
        return call(
            function, *arguments, status=status, stdin=stdin, allow_commands=True, **options
        )
    flags = [
        f"--{name.replace('_', '-')}={str(value).lower() if isinstance(value, bool) else value}"
        for name, value in options.items()
    ]
    return Step({"arguments": [COMMANDS[function], *flags, *arguments]}, status, stdin)


def single_steps(group, steps):
    return [Case(f"{group}-{name}", [step]) for name, step in steps.items()]


def sample(group, count, *axes, allowed=lambda *row: True):
    """Gives names and rows. Every value of every axis is used, and pairs repeat as seldom as a
    greedy choice among seeded draws can manage."""
    generator, used = random.Random(group), Counter()
    rows = [row for row in itertools.product(*axes) if allowed(*row)]

    def features(row):
        return [*enumerate(row), *itertools.combinations(enumerate(row), 2)]

    def staleness(row):
        unused = sum(not used[value] for value in enumerate(row))
        return -unused, sum(used[feature] for feature in features(row))

    chosen = {}
    for number in range(count):
        row = min(generator.choices(rows, k=60), key=staleness)
        used.update(features(row))
        chosen["-".join([f"{group}{number:02}", *map(str, row)])] = row
    unused = [value for i, axis in enumerate(axes) for value in axis if not used[i, value]]
    assert not unused, f"{count} cases of {group} leave out {unused}"
    return chosen.items()
