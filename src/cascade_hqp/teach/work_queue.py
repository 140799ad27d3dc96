"""Which images the models process. Each list is bounded, so 10,000 images cost no more than a few hundred."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Self

from cascade_hqp.teach.store import Store
from cascade_hqp.teach.suggestions import find_nesting_classes

MAX_EXAMPLES = 200
MAX_DRAFTS = 4
MAX_AUDITED = 200
MAX_CANDIDATES = 32
MIN_ESTABLISHED_IMAGES = 5


@dataclass(frozen=True)
class WorkQueue:
    """Image ids in order of priority. Only the train split is trained on.

    Attributes:
        examples: The confirmed images that the checkpoint is trained on.
        drafts: Unconfirmed images with a user's boxes. They affect the suggestions, never the checkpoint.
        audited: Other confirmed images, which are checked for label issues.
        candidates: The unconfirmed images to offer next, which are prepared in advance.
        class_image_counts: For each class, the number of examples that contain it.
        nesting_classes: The classes whose boxes lie inside one another in the examples and the drafts.
    """

    examples: list[str]
    drafts: list[str]
    audited: list[str]
    candidates: list[str]
    class_image_counts: Counter[int]
    nesting_classes: frozenset[int]

    @property
    def established_classes(self) -> set[int]:
        """The classes with enough examples to need no initial model."""
        counts = self.class_image_counts
        return {class_id for class_id in counts if counts[class_id] >= MIN_ESTABLISHED_IMAGES}

    @classmethod
    def from_store(cls, store: Store, visit_order: Mapping[str, int]) -> Self:
        """`visit_order` is higher for an image that was opened more recently."""
        images = {id_: image for id_, image in store.images.copy().items() if id_ not in store.read_errors}
        training_ids = {id_ for id_, image in images.items() if image.split == "train"}
        # Ids are digests, so their order samples the whole directory and not only its first video or day.
        image_ids = sorted(images, key=lambda id_: (-images[id_].edited, id_))
        confirmed = [id_ for id_ in image_ids if images[id_].confirmed]
        unconfirmed = [id_ for id_ in image_ids if not images[id_].confirmed]
        class_id_map = store.manifest.class_id_map
        classes_by_image = {
            id_: {class_id_map[box.category] for box in images[id_].boxes if box.category in class_id_map}
            for id_ in confirmed
            if id_ in training_ids
        }
        examples = _interleave_by_class(classes_by_image)[:MAX_EXAMPLES]
        example_ids = set(examples)
        drafts = [id_ for id_ in unconfirmed if images[id_].boxes and id_ in training_ids]
        unconfirmed.sort(key=lambda id_: (visit_order.get(id_, 0), id_ not in training_ids))
        return cls(
            examples=examples,
            drafts=drafts[:MAX_DRAFTS],
            audited=[id_ for id_ in confirmed if id_ not in example_ids][:MAX_AUDITED],
            candidates=unconfirmed[:MAX_CANDIDATES],
            class_image_counts=Counter(chain.from_iterable(classes_by_image[id_] for id_ in examples)),
            nesting_classes=find_nesting_classes(
                images[id_].remap_classes(class_id_map) for id_ in examples + drafts[:MAX_DRAFTS]
            ),
        )


def _interleave_by_class(classes_by_image: Mapping[str, set[int]]) -> list[str]:
    """Order the images round-robin by class, so that truncating the list drops no rare class."""
    images_by_class: dict[int | None, list[str]] = defaultdict(list)
    for image_id, class_ids in classes_by_image.items():
        for class_id in class_ids or [None]:
            images_by_class[class_id].append(image_id)
    interleaved = chain.from_iterable(zip_longest(*images_by_class.values()))
    return list(dict.fromkeys(filter(None, interleaved)))
