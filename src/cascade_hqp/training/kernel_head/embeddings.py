"""The kernel head's box embeddings, fitted to a task."""

import copy
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cascade_hqp.core.linear import apply_linear
from cascade_hqp.model.network.kernel import BoxEmbedder
from cascade_hqp.training.initialization import Model
from cascade_hqp.training.kernel_head.ridge import RegressionRows
from cascade_hqp.training.kernel_head.views import DecodedView, EncodedCrop

_PCA_CELL_COUNT = 8192


class ViewEmbedder:
    """Embeds boxes with the embedder of the model's kernel head or, without a head, with one fitted to `crops`."""

    def __init__(self, model: Model, crops: Sequence[EncodedCrop]) -> None:
        head = model.model.kernel_head
        self.box_embedder = copy.deepcopy(head.describer).cpu() if head else _fit_box_embedder(crops)

    def embed_view(self, view: DecodedView) -> Tensor:
        return self.box_embedder(view.crop.features, view.boxes[None])[0]

    def sample_rows(self, view: DecodedView, count: int, *, is_complete: bool) -> RegressionRows:
        return RegressionRows.from_view(view, self.box_embedder, count, is_complete=is_complete)


class CachedViewEmbedder(ViewEmbedder):
    """Caches the rows and embeddings of each labelled view for the view's lifetime, for repeated fits."""

    def __init__(self, model: Model, crops: Sequence[EncodedCrop]) -> None:
        super().__init__(model, crops)
        self._embeddings: WeakKeyDictionary[DecodedView, Tensor] = WeakKeyDictionary()
        self._rows: WeakKeyDictionary[DecodedView, tuple[tuple[int, bool], RegressionRows]] = (
            WeakKeyDictionary()
        )

    def embed_view(self, view: DecodedView) -> Tensor:
        if view not in self._rows:
            return super().embed_view(view)
        if view not in self._embeddings:
            self._embeddings[view] = super().embed_view(view).half()
        return self._embeddings[view].float()

    def sample_rows(self, view: DecodedView, count: int, *, is_complete: bool) -> RegressionRows:
        if view not in self._rows or self._rows[view][0] != (count, is_complete):
            rows = super().sample_rows(view, count, is_complete=is_complete)
            self._rows[view] = ((count, is_complete), rows)
        return self._rows[view][1]


def _fit_box_embedder(crops: Sequence[EncodedCrop]) -> BoxEmbedder:
    """Return an embedder with the mean and the principal components of the features of `crops`."""
    cells = torch.cat([crop.features.values[0].flatten(1).T for crop in crops])
    cells = cells[:: len(cells) // _PCA_CELL_COUNT | 1].float()
    box_embedder = BoxEmbedder(cells.shape[1])
    box_embedder.feature_mean.copy_(cells.mean(0))
    centered = (cells - box_embedder.feature_mean).T.contiguous()
    eigenvectors = torch.linalg.eigh(apply_linear(centered, centered)).eigenvectors
    box_embedder.components.copy_(eigenvectors[:, -len(box_embedder.components) :].T)
    return box_embedder
