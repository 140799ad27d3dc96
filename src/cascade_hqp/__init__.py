"""Object detectors from few labels or none.

Importing this package makes the Auto classes and `pipeline` know Cascade HQP-DETR, before or after
`import transformers`. It loads nothing slow: each public name, listed in `__init__.pyi`, is imported on first use.
"""

import lazy_loader
import wrapt

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _register(_transformers: object) -> None:
    from cascade_hqp.model.integration import register_auto_classes

    register_auto_classes()


wrapt.register_post_import_hook(_register, "transformers")
