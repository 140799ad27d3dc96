"""Self-contained HTML pages about a dataset and about an evaluation."""

import lazy_loader

# `inspect` starts without the metrics that the evaluation's page imports.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
