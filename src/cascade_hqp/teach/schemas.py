"""The bodies and query strings of the page's requests."""

from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from cascade_hqp.data.formats.project import BoxXyxy, FrozenModel
from cascade_hqp.teach.classes import ClassState
from cascade_hqp.teach.downloads import DownloadKind
from cascade_hqp.teach.job_requests import ModelPreset
from cascade_hqp.teach.suggestions import MIN_CONFIDENCE

RenderSize = Literal["thumbnail", "screen", "full"]


class FocusRequest(FrozenModel):
    """`window` is the part of the image that is on screen, or None for all of it."""

    window: BoxXyxy | None = None


class ClickRequest(FocusRequest):
    x: FiniteFloat
    y: FiniteFloat


class AddClassRequest(FrozenModel):
    name: str


class ChangeClassRequest(ClassState):
    """`previous` is the state that the change is based on."""

    previous: ClassState | None = None


class AutoLabelRequest(FrozenModel):
    confidence: float = Field(ge=MIN_CONFIDENCE, le=1)


class TrainingJobRequest(FrozenModel):
    preset: ModelPreset


class DownloadRequest(FrozenModel):
    kind: DownloadKind
    include_model_labels: bool = True


class GalleryQuery(BaseModel):
    """The gallery's filters. Other parameters, such as the token, are ignored."""

    state: Literal["new", "draft", "model", "confirmed", "damaged"] | None = None
    category: int | None = None
    only: Literal["empty", "flagged"] | None = None
    name: str = ""
    page: int = Field(0, ge=0)
