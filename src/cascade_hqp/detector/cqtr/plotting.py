"""A plot of query trajectories over the last decoder layers."""

from typing import TYPE_CHECKING, Any

from PIL import Image
from torch import Tensor
from torchvision import ops

from cascade_hqp.detector.cqtr.trajectories import Trajectories
from cascade_hqp.io.images import load_reduced_image
from cascade_hqp.structures.boxes import scale_boxes, xyxy_to_cxcywh, xyxy_to_xywh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_QUERIES = 40
MIN_SCORE = 0.05
_PANEL_INCHES = 4


def draw_trajectories(image: Image.Image, trajectories: Trajectories, *, max_side: float) -> "Figure":
    """Return one subplot per layer, with the top-scoring small queries' boxes and the paths of their centers.

    Color encodes a query's evidence, and opacity its score at that layer.

    Args:
        image: The image whose pixel coordinates `trajectories` use.
        trajectories: The trajectories of one view.
        max_side: The largest box to show, as a fraction of the image's side. 1 shows all sizes.
    """
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure

    final_boxes = scale_boxes(trajectories.boxes_xyxy[-1], 1 / image.width, 1 / image.height).clamp(0, 1)
    max_scores = trajectories.scores.amax((0, 2)) * (ops.box_area(final_boxes) <= max_side**2)
    queries = max_scores.argsort(descending=True)[:MAX_QUERIES]
    queries = queries[max_scores[queries] >= MIN_SCORE].flip(0)  # The highest score is drawn last, on top.
    boxes = trajectories.boxes_xyxy[:, queries]
    scores = trajectories.scores[:, queries].amax(2)
    evidence = trajectories.compute_evidence().amax(1)[queries]

    layer_count = len(boxes)
    aspect = min(max(image.height / image.width, 0.4), 2)
    figure = Figure((_PANEL_INCHES * layer_count + 1, _PANEL_INCHES * aspect + 0.5), layout="constrained")
    color_scale = ScalarMappable(Normalize(0.5, 1), "plasma")
    colors = color_scale.to_rgba(evidence.numpy())
    background = load_reduced_image(image).image.convert("L")
    all_axes = figure.subplots(1, layer_count, squeeze=False)[0]
    for layer, axes in enumerate(all_axes):
        axes.imshow(background, cmap="gray", vmin=0, vmax=400, extent=(0, image.width, image.height, 0))
        axes.set(title="Last layer" + (f" - {layer_count - 1 - layer}" if layer < layer_count - 1 else ""))
        axes.autoscale(False)
        axes.set_axis_off()
        for query, color in enumerate(colors):
            _draw_query(axes, boxes[: layer + 1, query], color, 0.3 + 0.7 * float(scores[layer, query]))
    figure.colorbar(color_scale, ax=list(all_axes), label="Evidence", extend="min", shrink=0.8, pad=0.01)
    return figure


def _draw_query(axes: Any, path_xyxy: Tensor, color: Any, opacity: float) -> None:
    from matplotlib.patches import Rectangle

    left, top, width, height = xyxy_to_xywh(path_xyxy[-1]).tolist()
    axes.add_patch(Rectangle((left, top), width, height, fill=False, color=color, alpha=opacity))
    axes.plot(*xyxy_to_cxcywh(path_xyxy)[:, :2].T.tolist(), ".-", color=color, linewidth=1, markersize=2)
