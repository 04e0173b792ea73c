"""Loaders that can stop and resume, built on torch's DataLoader.

`api.make_loader` chooses between `map_style` and `iterable`. Both get their epochs and their state
from `base`.
"""
