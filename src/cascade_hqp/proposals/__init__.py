"""Class-agnostic boxes from SAM."""

# Importing transformers registers our models, which imports this package's modules, so it must come first.
import transformers  # noqa: F401
