"""From prompts to images, through diffusers (section 3.3.2 of the paper)."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from cascade_hqp.core.errors import require_extra, translate_model_errors
from cascade_hqp.io.images import load_image
from cascade_hqp.synthesis.memory import (
    Offload,
    get_weights_dtype,
    measure_component_sizes,
    resolve_image_model_offload,
)

_MAX_BLACK_PIXEL_VALUE = 0.04  # No pixel of a black image is brighter than this.
_SCHNELL_DEFAULTS = {"num_inference_steps": 4, "guidance_scale": 0.0, "max_sequence_length": 256}


def require_image_model(model: str) -> None:
    """Raise unless diffusers is installed and `model` is accessible. Loads no weights."""
    with translate_model_errors(model):
        _import_pipeline_class().load_config(model)


class ImageGenerator:
    """A text-to-image pipeline with a separate seed for each image.

    `steps` and `guidance` default to 4 and 0 for FLUX.1-schnell, and otherwise to the pipeline's own values.
    """

    def __init__(
        self,
        model: str,
        device: torch.device,
        *,
        size: tuple[int, int],
        steps: int | None = None,
        guidance: float | None = None,
        offload: Offload = "auto",
    ) -> None:
        with translate_model_errors(model):
            self._pipeline = _import_pipeline_class().from_pretrained(
                model, dtype=get_weights_dtype(device), use_safetensors=True
            )
        self._pipeline.set_progress_bar_config(disable=True)
        self._pipeline.vae.enable_slicing()
        component_sizes = measure_component_sizes(self._pipeline.components.values())
        offload = resolve_image_model_offload(device, offload, component_sizes)
        if offload == "none":
            self._pipeline.to(device)
        elif offload == "model":
            self._pipeline.enable_model_cpu_offload(device=device)
        else:
            self._pipeline.enable_sequential_cpu_offload(device=device)

        is_flux = type(self._pipeline).__name__ == "FluxPipeline"
        defaults = (
            _SCHNELL_DEFAULTS if is_flux and not self._pipeline.transformer.config.guidance_embeds else {}
        )
        overrides = {
            "width": size[0],
            "height": size[1],
            "num_inference_steps": steps,
            "guidance_scale": guidance,
        }
        self.options = {**defaults, **{key: value for key, value in overrides.items() if value is not None}}

    def __call__(self, prompts: Sequence[str], seeds: Sequence[int]) -> list[Image.Image | None]:
        """Return an image for each prompt, or `None` for a black or non-finite output.

        The pipeline may round the size down to a supported one.
        """
        # Generators on the CPU give the same noise on every device.
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        images = self._pipeline(
            prompt=list(prompts), generator=generators, output_type="pt", **self.options
        ).images
        return [
            load_image(image) if image.isfinite().all() and image.max() > _MAX_BLACK_PIXEL_VALUE else None
            for image in images
        ]


def _import_pipeline_class() -> Any:
    with require_extra("flux", "Generating images"):
        from diffusers import DiffusionPipeline
    return DiffusionPipeline
