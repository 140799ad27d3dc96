"""Cascade HQP-DETR as a Transformers model."""

# Importing transformers registers our models, which imports this package's modules, so it must come first.
import transformers  # noqa: F401
