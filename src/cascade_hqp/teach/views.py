"""Images as the page receives them: as JSON values, and rendered."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import load_image, load_reduced_image, read_image_size
from cascade_hqp.teach.schemas import GalleryQuery, RenderSize
from cascade_hqp.teach.service import SuggestionService
from cascade_hqp.teach.store import Store

PAGE_SIZE = 48

_MAX_SIZES = {"thumbnail": 480, "screen": 4096, "full": 16384}  # Browsers decode nothing much larger.


def build_image_view(service: SuggestionService, image_id: str) -> dict[str, Any]:
    store = service.store
    suggestions = service.get_suggestions(image_id)
    return {
        **_build_summary(store, image_id),
        "read_error": store.read_errors.get(image_id),
        **store.images[image_id].model_dump(
            include={"revision", "split", "boxes", "confirmed", "reviewed", "frame"}
        ),
        "suggestions": [label.model_dump() for label in suggestions],
        "model_label_ids": service.find_model_label_ids(image_id, suggestions),
        "label_issues": service.review.get_issues(image_id).boxes,
        "prepared": image_id in service.predictor.embeddings,
        "next": service.selector.select_next_image(image_id),
    }


def build_gallery_view(service: SuggestionService, query: GalleryQuery) -> dict[str, Any]:
    """Return the ids of all images that match `query`, sorted by name, and the cards of one page."""
    images, class_id_map = service.store.images.copy(), service.store.manifest.class_id_map
    image_ids = [image_id for image_id in images if _matches_query(service, image_id, query, class_id_map)]
    image_ids.sort(key=lambda image_id: images[image_id].name.casefold())
    page = min(query.page, max(len(image_ids) - 1, 0) // PAGE_SIZE)
    cards = [_build_card(service, image_id) for image_id in image_ids[page * PAGE_SIZE :][:PAGE_SIZE]]
    return {"ids": image_ids, "page": page, "page_size": PAGE_SIZE, "cards": cards}


def render_image(store: Store, image_id: str, size: RenderSize) -> bytes:
    """Return a JPEG of the image as the models get it: upright, in RGB and without metadata."""
    with store.read_image(image_id) as path:
        image = load_image(path) if size == "full" else load_reduced_image(path).image
    return encode_jpeg(image, size)


def encode_jpeg(image: Image.Image, size: RenderSize) -> bytes:
    """Reduce `image` in place, and return it as a JPEG without metadata."""
    image.thumbnail((_MAX_SIZES[size], _MAX_SIZES[size]))
    image.info = {}
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80 if size == "thumbnail" else 92)
    return buffer.getvalue()


def get_image_state(store: Store, image_id: str) -> str:
    return "damaged" if image_id in store.read_errors else store.images[image_id].state


def _matches_query(
    service: SuggestionService, image_id: str, query: GalleryQuery, class_id_map: Mapping[int, int]
) -> bool:
    image = service.store.images[image_id]
    if query.state not in (None, get_image_state(service.store, image_id)):
        return False
    if query.name.casefold() not in image.name.casefold():
        return False
    if query.only == "flagged" and not service.review.get_issues(image_id):
        return False
    if query.only != "empty" and query.category is None:
        return True
    class_ids = {class_id_map[box.category] for box in image.labels if box.category in class_id_map}
    if query.only == "empty" and (class_ids or image.state not in ("confirmed", "model")):
        return False
    return query.category in (None, *class_ids)


def _build_card(service: SuggestionService, image_id: str) -> dict[str, Any]:
    return {
        **_build_summary(service.store, image_id),
        "boxes": [label.model_dump() for label in service.store.get_resolved_image(image_id).labels],
        "flagged": bool(service.review.get_issues(image_id)),
    }


def _build_summary(store: Store, image_id: str) -> dict[str, Any]:
    size = None
    with suppress(InputError), store.read_image(image_id) as path:
        size = read_image_size(path)
    name = store.images[image_id].name
    return {"id": image_id, "name": name, "size": size, "state": get_image_state(store, image_id)}
