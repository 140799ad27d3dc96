"""Choose one correction for a whole stream of images, without labels."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

import torch

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.cqtr.reliability import compute_conflict
from cascade_hqp.detector.cqtr.trajectories import ViewCandidates
from cascade_hqp.io.atomic import write_file
from cascade_hqp.structures.detections import Detections

Route = Literal["trajectory", "conflict"]

DEFAULT_ROUTE: Route = "trajectory"
MIN_SPREAD = 0.05
MAX_CONFLICT = 0.15


@dataclass(frozen=True)
class CqtrCalibration:
    """The correction for one model and image domain, and the statistics that selected it.

    Attributes:
        route: The chosen correction.
        evidence_spread: The standard deviation of the extra views' evidence, weighted by score.
        mean_conflict: Their mean conflict with the native view, weighted by score.
        model_type: The `model_type` of the calibrated model.
    """

    route: Route
    evidence_spread: float
    mean_conflict: float
    model_type: str

    @classmethod
    def from_views(cls, views: Iterable[tuple[ViewCandidates, Detections]], model_type: str) -> Self:
        """Route by pairs of an extra view's candidates and the same image's native detections.

        The "trajectory" route needs a spread of `MIN_SPREAD` or more and a conflict of `MAX_CONFLICT` or less.
        """
        rows = [
            torch.stack([extra.detections.scores, extra.evidence, compute_conflict(extra.detections, native)])
            for extra, native in views
        ]
        if not rows:
            return cls(DEFAULT_ROUTE, 0.0, 0.0, model_type)
        scores, evidence, conflicts = torch.cat(rows, dim=1).double()
        weights = scores / scores.sum().clamp(min=1e-30)
        spread = float((weights @ (evidence - weights @ evidence) ** 2).sqrt())
        mean_conflict = float(weights @ conflicts)
        route: Route = "trajectory" if spread >= MIN_SPREAD and mean_conflict <= MAX_CONFLICT else "conflict"
        return cls(route, spread, mean_conflict, model_type)

    def save(self, path: Path) -> None:
        write_file(path, json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_bytes())
            if saved["route"] not in ("trajectory", "conflict"):
                raise ValueError(f"its route is {saved['route']!r}")
            spread = float(saved["evidence_spread"])
            mean_conflict = float(saved["mean_conflict"])
            return cls(saved["route"], spread, mean_conflict, saved["model_type"])
        except (OSError, ValueError, TypeError, KeyError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{path}: cannot read a CQTR calibration ({cause}). Check the path, or calibrate again."
            ) from error
