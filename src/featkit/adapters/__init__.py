"""featkit behind the feature extractors of transformers and lhotse.

Neither library is imported before its adapter is called.
"""

from typing import Any, TypeVar

__all__ = ["for_lhotse", "for_transformers"]

_T = TypeVar("_T")


def for_transformers(extractor: _T) -> _T:
    """A copy of a feature extractor, or of a processor that has one, whose spectra are featkit's.

    It is still an instance of its class, whose padding, masks, truncation and saving it keeps.
    It follows an attribute that is changed on it afterwards, as the original would.
    """
    from featkit.adapters._transformers import adapt

    adapted: _T = adapt(extractor)
    return adapted


def for_lhotse(front: Any) -> Any:
    """A lhotse extractor for a `featkit.FrontEnd`, or a faster copy of lhotse's Fbank or Mfcc."""
    from featkit.adapters._lhotse import adapt

    return adapt(front)


def __dir__() -> list[str]:
    return __all__
