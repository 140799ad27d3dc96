"""Decide which views of an image to run."""

from PIL import Image

from cascade_hqp.detector.cqtr import crowded_images
from cascade_hqp.detector.cqtr.scaling import compute_zoom_window_size, create_counterfactual_view
from cascade_hqp.detector.cqtr.settings import CqtrSettings
from cascade_hqp.detector.cqtr.tracer import Tracer
from cascade_hqp.detector.cqtr.trajectories import ViewTrace
from cascade_hqp.detector.cqtr.zoom import select_zoom_windows
from cascade_hqp.structures.detections import Proposals
from cascade_hqp.structures.views import View


def trace_views(
    tracer: Tracer,
    image: Image.Image,
    proposals: Proposals | None,
    settings: CqtrSettings,
    *,
    horizontal_flip: bool,
) -> list[ViewTrace]:
    """Trace the native view, then the views that `settings` and its trajectories call for.

    Args:
        horizontal_flip: Whether to flip the downscaled and zoomed views.
    """
    native_trace = tracer.trace_native_view(image, proposals)
    native = native_trace.view
    constraints = tracer.input_constraints
    is_crowded = settings.zoom and tracer.is_crowded(native_trace)
    settings = tracer.adapt_settings(settings, native_trace)
    scale = settings.view_scale or tracer.view_scale
    size = constraints.scale_size(native.size, scale * (crowded_images.WINDOW_SCALE if is_crowded else 1))
    views = []
    if settings.rescale:
        upscaled_view = create_counterfactual_view(native, settings, constraints)
        if upscaled_view is not None:
            views.append(upscaled_view)
    if settings.shrink:
        views.append(View(native.window, size, horizontal_flip))
    if settings.zoom:
        magnification = crowded_images.WINDOW_MAGNIFICATION if is_crowded else 1
        windows = select_zoom_windows(
            *tracer.compute_zoom_priorities(native_trace),
            native.window_size,
            compute_zoom_window_size(native, size, settings, magnification),
            limit=settings.max_windows,
            min_priority=settings.min_demand,
        )
        views += [View(window, size, horizontal_flip) for window in windows]
    traces = [native_trace, *(tracer.trace_view(image, view, proposals) for view in views)]
    if is_crowded:
        size = constraints.scale_size(native.size, scale * crowded_images.DETAIL_WINDOW_SCALE)
        windows = crowded_images.select_detail_windows(
            traces, size, limit=settings.max_windows // 2, min_priority=settings.min_demand
        )
        traces += [
            tracer.trace_view(image, View(window, size, horizontal_flip), proposals) for window in windows
        ]
    return traces
