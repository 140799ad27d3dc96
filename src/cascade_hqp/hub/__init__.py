"""Publishing checkpoints and datasets on the Hugging Face Hub."""

from cascade_hqp.hub.upload import publish

__all__ = ["publish"]
