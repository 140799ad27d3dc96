"""Candidate boxes from point prompts on embedded images, normalized to each image and returned on the host."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Self

import torch
from torch import Tensor
from torchvision import ops

from cascade_hqp.core.batching import group_indices
from cascade_hqp.core.devices import upload_tensor
from cascade_hqp.proposals.sam.masks import compute_stability, masks_to_boxes
from cascade_hqp.proposals.sam.model import ImageEmbedding
from cascade_hqp.proposals.settings import ProposalSettings
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.structures.detections import Proposals

# Upsampling seldom raises a mask's stability by as much as this.
_STABILITY_MARGIN = 0.1
# The limits on prompts in the transformer, and on prompts x image tokens in the upscaler.
_CPU_CHUNKS, _GPU_CHUNKS = (32, 6144), (2048, 2**18)
# The limit on prompts x image tokens in the transformer, which then takes about 1 GB in half precision.
_MAX_TRANSFORMER_TOKENS = 2**20
# The round size determines which points are skipped, so it is the same on every device.
_POINTS_PER_ROUND = 16
_PLASTIC_NUMBER = 1.324717957244746


@dataclass(frozen=True)
class _PointResults:
    """The four masks of each point, reduced to what selection needs. Leading dimensions are `([images,] points)`.

    Attributes:
        boxes: `(..., 4, 4)` `xyxy`, in cells of the logits.
        scores: `(..., 4)`.
        is_accepted: `(..., 4)`, whether a mask passes `min_predicted_iou` and `min_stability`.
        is_covered: `(..., all points)`, which of the image's points lie inside this point's finished mask.
    """

    boxes: Tensor
    scores: Tensor
    is_accepted: Tensor
    is_covered: Tensor

    def __getitem__(self, index: Tensor | int) -> Self:
        return type(self)(*(column[index] for column in vars(self).values()))

    def to_host(self) -> Self:
        return type(self)(*(column.cpu() for column in vars(self).values()))

    def get_accepted_proposals(self) -> Proposals:
        return Proposals(self.boxes, self.scores)[self.is_accepted]


def generate_spread_points(width: int, height: int, count: int) -> Tensor:
    """Return `(count, 2)` evenly spread pixels. No two share a row or a column, so thin objects are hit."""
    steps = _PLASTIC_NUMBER ** -torch.arange(1, 3, dtype=torch.float64)  # The R2 sequence.
    return ((0.5 + torch.arange(1, count + 1)[:, None] * steps) % 1).float() * torch.tensor([width, height])


def generate_grid_points(width: int, height: int, count: int) -> Tensor:
    """Return the centers of a square grid of about `count` cells, row by row."""
    grid_size = math.isqrt(count)
    centers = (torch.arange(grid_size) + 0.5) / grid_size
    return torch.cartesian_prod(centers * height, centers * width).flip(1)


def generate_ranked_candidates(
    images: Sequence[ImageEmbedding], count: int, settings: ProposalSettings
) -> list[Proposals]:
    """Return the boxes of all four masks of `count` evenly spread points, or of those that are not skipped.

    A GPU decodes all points of several images at once, and the host then drops the points that would have been
    skipped. The result is the same, without a synchronization after each round.
    """
    candidates: dict[int, Proposals] = {}
    pending_results = []
    for group in group_indices((image.width, image.height) for image in images):
        first = images[group[0]]
        points = generate_spread_points(first.width, first.height, count)
        batch_size = 0 if first.values.is_cpu else _get_chunk_sizes(first)[0] // count
        for indices in batched(group, max(batch_size, 1)):
            batch = ImageEmbedding.concatenate([images[index] for index in indices])
            if batch_size or settings.finished_score is None:
                pending_results.append((indices, _evaluate_points(batch, points, points, settings)))
            else:
                candidates[indices[0]] = _decode_in_rounds(batch, points, settings)
    for indices, device_results in pending_results:
        results = device_results.to_host()
        for row, index in enumerate(indices):
            if settings.finished_score is None:
                candidates[index] = results[row].get_accepted_proposals()
            else:
                candidates[index] = _select_in_rounds(results[row].__getitem__, count)
    return [
        candidates[index].with_boxes(image.normalize_boxes(candidates[index].boxes_xyxy))
        for index, image in enumerate(images)
    ]


def masks_to_proposals(image: ImageEmbedding, predicted_iou: Tensor, logits: Tensor) -> Proposals:
    """Score masks by predicted IoU x stability, and read their boxes at the decoder's own resolution."""
    logits = image.remove_padding(logits)
    return Proposals(image.normalize_boxes(masks_to_boxes(logits)), predicted_iou * compute_stability(logits))


def generate_reference_candidates(
    image: ImageEmbedding, count: int, settings: ProposalSettings, size: tuple[int, int]
) -> Proposals:
    """Filter masks as `segment_anything` does, but upsample only those that can pass to the original `size`."""
    width, height = min(size, (image.width, image.height))
    points = generate_grid_points(image.width, image.height, count)
    candidates = [Proposals(torch.empty(0, 4), torch.empty(0))]
    for predicted_iou, logits in _generate_reference_masks(image, points, settings.min_predicted_iou):
        may_pass = (
            compute_stability(image.remove_padding(logits)) >= settings.min_stability - _STABILITY_MARGIN
        )
        may_pass &= predicted_iou > settings.min_predicted_iou
        if may_pass.any():
            masks = image.upsample_logits(logits[may_pass], width, height)
            boxes = scale_boxes(
                masks_to_boxes(torch.where(masks > 0, 1.0, -1.0)).cpu(), 1 / width, 1 / height
            )
            is_stable = compute_stability(masks).cpu() >= settings.min_stability
            candidates.append(Proposals(boxes, predicted_iou[may_pass].cpu())[is_stable])
    return Proposals.concatenate(candidates)


def deduplicate_proposals(candidates: Proposals, settings: ProposalSettings) -> Proposals:
    """Return the pixel boxes that survive NMS, best first.

    SAM's score says little about which of two similar boxes fits an object, so the `ranked` method keeps the
    lower-scoring one at half its score.
    """
    if settings.method == "reference":
        # `segment_anything` compares boxes whose far corner is their last pixel.
        inclusive_boxes = candidates.boxes_xyxy - candidates.boxes_xyxy.new_tensor([0, 0, 1, 1])
        return candidates[ops.nms(inclusive_boxes, candidates.scores, settings.nms_iou)]
    candidates = candidates[ops.nms(candidates.boxes_xyxy, candidates.scores, (1 + settings.nms_iou) / 2)]
    scores = candidates.scores / 2
    scores[ops.nms(candidates.boxes_xyxy, candidates.scores, settings.nms_iou)] *= 2
    return Proposals(candidates.boxes_xyxy, scores).sort_by_score()


def _decode_in_rounds(image: ImageEmbedding, points: Tensor, settings: ProposalSettings) -> Proposals:
    """Decode only those of one image's `points` that are not skipped."""

    def evaluate_round(indices: Tensor) -> _PointResults:
        return _evaluate_points(image, points[indices], points, settings).to_host()[0]

    return _select_in_rounds(evaluate_round, len(points))


def _select_in_rounds(get_results: Callable[[Tensor], _PointResults], count: int) -> Proposals:
    """Take `count` points in rounds, and skip each point that lies inside a finished mask of an earlier round."""
    pending_indices = torch.arange(count)
    candidates = []
    while len(pending_indices):
        results = get_results(pending_indices[:_POINTS_PER_ROUND])
        candidates.append(results.get_accepted_proposals())
        pending_indices = pending_indices[_POINTS_PER_ROUND:]
        pending_indices = pending_indices[~results.is_covered.any(0)[pending_indices]]
    return Proposals.concatenate(candidates)


def _evaluate_points(
    images: ImageEmbedding, points: Tensor, all_points: Tensor, settings: ProposalSettings
) -> _PointResults:
    """Prompt each of `images` with `points`, without waiting for the device."""
    cells = upload_tensor((all_points / images.stride).long(), images.values.device)
    chunks = []
    for predicted_iou, logits in _generate_masks(images, points):
        unpadded_logits = images.remove_padding(logits)
        scores = predicted_iou * compute_stability(unpadded_logits)
        is_confident = predicted_iou > settings.min_predicted_iou
        is_accepted = is_confident & (scores >= settings.min_stability * predicted_iou)
        is_covered = is_accepted[..., :0]
        if settings.finished_score is not None:
            is_finished = (scores >= settings.finished_score) & is_confident.any(-1, keepdim=True)
            is_covered = _sample_smallest_masks(logits > 0, is_finished, cells)
        chunks.append((masks_to_boxes(unpadded_logits), scores, is_accepted, is_covered))
    return _PointResults(*(torch.cat(column, dim=1) for column in zip(*chunks, strict=True)))


def _sample_smallest_masks(masks: Tensor, is_eligible: Tensor, cells_xy: Tensor) -> Tensor:
    """Return each point's smallest eligible mask at `cells_xy`. Larger masks may contain other objects."""
    areas = masks.flatten(-2).sum(-1, dtype=torch.int32).float()
    smallest = areas.masked_fill(~is_eligible, torch.inf).argmin(-1, keepdim=True)
    samples = masks[..., cells_xy[:, 1], cells_xy[:, 0]].take_along_dim(smallest[..., None], dim=-2)
    return samples[..., 0, :] & is_eligible.any(-1, keepdim=True)


def _get_chunk_sizes(images: ImageEmbedding) -> tuple[int, int]:
    """Return how many points the transformer takes at once on all `images`, and how many the upscaler takes."""
    max_prompts, max_upscaler_tokens = _CPU_CHUNKS if images.values.is_cpu else _GPU_CHUNKS
    transformer_size = min(max_prompts, _MAX_TRANSFORMER_TOKENS // images.token_count)
    upscaler_size = max_upscaler_tokens // images.token_count
    image_count = len(images.values)
    return max(transformer_size // image_count, 1), max(upscaler_size // image_count, 1)


def _generate_masks(images: ImageEmbedding, points: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield `(images, points, 4)` predicted IoUs and `(images, points, 4, rows, columns)` logits, in chunks."""
    transformer_size, upscaler_size = _get_chunk_sizes(images)
    decoder = images.decoder
    batch_shape = len(images.values), -1
    for chunk in upload_tensor(points, decoder.device).split(transformer_size):
        decoded = decoder.decode_points(chunk)
        logits = [
            decoder.compute_mask_logits(decoded[start : start + upscaler_size]).unflatten(0, batch_shape)
            for start in range(0, len(chunk), upscaler_size)
        ]
        yield decoded.predicted_iou.unflatten(0, batch_shape), torch.cat(logits, dim=1)


def _generate_reference_masks(
    image: ImageEmbedding, points: Tensor, min_predicted_iou: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the predicted IoUs and logits of the multimask outputs, for the points that exceed `min_predicted_iou`."""
    transformer_size, upscaler_size = _get_chunk_sizes(image)
    for chunk in upload_tensor(points, image.decoder.device).split(transformer_size):
        decoded = image.decoder.decode_points(chunk)
        prompt_indices = (decoded.predicted_iou[:, 1:].amax(1) > min_predicted_iou).nonzero()[:, 0]
        for start in range(0, len(prompt_indices), upscaler_size):
            selected = decoded[prompt_indices[start : start + upscaler_size]]
            yield selected.predicted_iou[:, 1:], image.decoder.compute_mask_logits(selected)[:, 1:]
