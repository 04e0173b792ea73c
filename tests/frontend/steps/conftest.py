from tests.support.processors import processor

__all__ = ["processor"]
