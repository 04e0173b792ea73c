"""What the campaigns share: the arguments, a corpus, and the jobs on it."""

import functools
import math
import random

from tests.stress import corpus
from tests.stress.jobs import JOB_COUNTS, RECIPES, Job

_RECORDINGS = 120


class Settings:
    def __init__(self, arguments, folder):
        self.arguments, self.folder = arguments, folder

    def random(self, case):
        """A case draws the same numbers whichever others run."""
        return random.Random(f"{self.arguments.seed} {case}")

    def job_counts(self, case, counts=JOB_COUNTS):
        """Values for --jobs without end, in shuffled rounds, so that a few runs meet them all."""
        shuffler = self.random(f"{case} jobs")
        while True:
            yield from shuffler.sample(counts, len(counts))

    def count(self, full):
        return math.ceil(full * self.arguments.share)

    def some(self, cases):
        chosen = self.random(len(cases)).sample(range(len(cases)), self.count(len(cases)))
        return [cases[number] for number in sorted(chosen)]

    @functools.cached_property
    def corpus(self):
        corpus.build(self.folder / "corpus", max(6, self.count(_RECORDINGS)))
        return self.folder / "corpus"

    @functools.cached_property
    def jobs(self):
        return [Job(name, self.corpus.parent) for name in self.arguments.recipes or RECIPES]
