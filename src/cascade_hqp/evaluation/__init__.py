"""Scoring a detector, or its saved results, on a dataset."""

import lazy_loader

# Only running a model needs PyTorch, and saved results must be scored without it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
