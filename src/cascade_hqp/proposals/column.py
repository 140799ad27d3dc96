"""A dataset's `proposals` column, and the conditions under which it replaces running SAM.

Each cell records its origin in `made_by`, so that the origin survives selection, concatenation and publishing, and
reaches a collator, which receives only rows.
"""

import functools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from datasets import List, Value

from cascade_hqp.data.schema import BOXES_FEATURE
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.proposals.sam.identity import get_portable_name
from cascade_hqp.proposals.settings import ALGORITHM_VERSION, ProposalSettings
from cascade_hqp.structures.boxes import to_box_tensor, xywh_to_xyxy, xyxy_to_xywh
from cascade_hqp.structures.detections import Proposals

logger = logging.getLogger(__name__)

PROPOSALS_FEATURE = {"bbox": BOXES_FEATURE, "score": List(Value("float32")), "made_by": Value("string")}
# The `made_by` of a user's own boxes, which are used under any settings.
CUSTOM_ORIGIN = "custom"


def proposals_to_cell(proposals: Proposals, made_by: str = CUSTOM_ORIGIN) -> dict[str, Any]:
    boxes = xyxy_to_xywh(proposals.boxes_xyxy)
    return {"bbox": boxes.tolist(), "score": proposals.scores.tolist(), "made_by": made_by}


def proposals_from_cell(cell: Mapping[str, Any]) -> Proposals:
    return Proposals(xywh_to_xyxy(to_box_tensor(cell["bbox"])), torch.as_tensor(cell["score"]).float())


def format_proposal_origin(settings: ProposalSettings) -> str:
    """Return the `made_by` of the proposals that `settings` give. It holds no local path."""
    fields = asdict(settings) | {"model": get_portable_name(settings.model), "version": ALGORITHM_VERSION}
    return json.dumps(fields, sort_keys=True)


def is_compatible_origin(made_by: str | None, settings: ProposalSettings) -> bool:
    """Return whether stored proposals of this origin may replace those of `settings`, and warn if not."""
    if made_by == CUSTOM_ORIGIN or (made_by is not None and made_by == format_proposal_origin(settings)):
        return True
    _warn_once(made_by)
    return False


def get_or_generate_proposals(
    rows: Sequence[Mapping[str, Any]],
    images: Sequence[LoadedImage],
    settings: ProposalSettings,
    propose: Callable[[list[LoadedImage]], list[Proposals] | None],
) -> list[Proposals]:
    """Return the proposals that `settings` give each row: its stored ones if they are those, or else SAM's.

    Args:
        rows: Dataset rows, with or without a `proposals` column.
        images: Their images.
        settings: Those of the model that the proposals are for.
        propose: Runs SAM under `settings`.
    """
    stored = [_read_compatible_cell(row.get("proposals"), settings) for row in rows]
    missing = [image for image, proposals in zip(images, stored, strict=True) if proposals is None]
    generated = iter(propose(missing) or []) if missing else iter([])
    return [next(generated) if proposals is None else proposals for proposals in stored]


def _read_compatible_cell(cell: Any, settings: ProposalSettings) -> Proposals | None:
    if cell is None:
        return None
    made_by = cell.get("made_by") if isinstance(cell, Mapping) else None
    return proposals_from_cell(cell) if is_compatible_origin(made_by, settings) else None


@functools.cache
def _warn_once(made_by: str | None) -> None:
    if made_by is None:
        logger.warning(
            "The dataset's `proposals` column does not say what made it, so SAM runs instead. "
            f"To use it as it is, give its cells a `made_by` of '{CUSTOM_ORIGIN}'."
        )
    else:
        logger.warning("The dataset's `proposals` column was made by other settings, so SAM runs instead.")
