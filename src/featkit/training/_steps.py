from typing import Any


class Steps:
    def __init__(self, *_: Any) -> None: ...
    def __call__(self, key: str, label: Any, matrix: Any) -> Any:
        return matrix

    def counts(self, frames: Any) -> Any:
        return frames
