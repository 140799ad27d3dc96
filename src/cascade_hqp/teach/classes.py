"""Changes to a project's class list. No box changes with it, so every change can be undone."""

import unicodedata
from collections.abc import Sequence
from itertools import chain, count

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import FrozenModel, ProjectClass, ProjectManifest
from cascade_hqp.data.values import normalize_class_name
from cascade_hqp.web.application import ConflictError

MAX_CLASSES = 5000
MAX_NAME_LENGTH = 200


class ClassState(FrozenModel):
    """The fields of a class that the user can change."""

    name: str
    merged_into: int | None = None
    removed: bool = False


def fold_name(name: str) -> str:
    """Return a key that ignores case, whitespace and character width."""
    return normalize_class_name(unicodedata.normalize("NFKC", name)).casefold()


def get_class_ids(manifest: ProjectManifest) -> dict[str, int]:
    """Return the id for each current and former name. An active class has priority for its own name."""
    class_id_map = manifest.class_id_map
    categories = sorted(manifest.classes, key=lambda category: category.id in class_id_map)
    class_ids = {category.name: category.id for category in categories}
    class_ids |= {category.first_name: category.id for category in categories if category.first_name}
    return class_ids | {name: class_id for class_id, name in manifest.names.items()}


def declare_classes(
    manifest: ProjectManifest, names: Sequence[str], preferred_ids: Sequence[int], *, match_former_names: bool
) -> tuple[ProjectManifest, list[int]]:
    """Return the manifest with the missing classes of a dataset or model added, and the id of each name.

    Args:
        preferred_ids: For each name, the id to use if it is free. May be empty.
        match_former_names: Also match renamed, merged and removed classes, so that repeating a command
            undoes nothing. Must be false for a new dataset, whose labels they would capture.
    """
    names = [normalize_class_name(name) for name in names]
    categories = {category.id: category for category in manifest.classes}
    class_ids = get_class_ids(manifest) if match_former_names else {}
    active_ids = {name: class_id for class_id, name in manifest.names.items()}
    # Names that one dataset distinguishes only by case stay separate classes.
    folded_ids = {fold_name(name): class_id for name, class_id in active_ids.items() if name not in names}
    class_ids |= active_ids
    for index, name in enumerate(names):
        if name not in active_ids and fold_name(name) in folded_ids:
            class_ids[name] = folded_ids.pop(fold_name(name))
        elif name not in class_ids:
            is_free = bool(preferred_ids) and preferred_ids[index] not in categories
            class_id = preferred_ids[index] if is_free else max(categories, default=0) + 1
            categories[class_id] = ProjectClass(id=class_id, name=name, first_name=name)
            class_ids[name] = class_id
    return _replace_classes(manifest, categories), [class_ids[name] for name in names]


def add_class(manifest: ProjectManifest, name: str) -> tuple[ProjectManifest, int]:
    """Return the manifest with an active class `name`, and its id. Idempotent."""
    name = _validate_name(name)
    existing_id = _find_active_id(manifest, name)
    if existing_id is not None:
        return manifest, existing_id
    categories = {category.id: category for category in manifest.classes}
    if len(categories) >= MAX_CLASSES:
        raise InputError(f"A project can have {MAX_CLASSES:,} classes. Rename one that is unused.")
    class_id = max(categories, default=0) + 1
    categories[class_id] = ProjectClass(id=class_id, name=name)
    return _replace_classes(manifest, categories), class_id


def change_class(
    manifest: ProjectManifest, class_id: int, requested: ClassState, previous: ClassState | None = None
) -> ProjectManifest:
    """Return the manifest with a class renamed, merged, removed or restored.

    Args:
        previous: The state that the change is based on. Only the fields that differ from it are changed.

    Raises:
        ConflictError: If such a field holds neither its previous nor its requested value.
    """
    categories = {category.id: category for category in manifest.classes}
    if class_id not in categories:
        raise InputError(f"The project has no class with the id {class_id}. Reload the page.")
    current = categories[class_id]
    changes = _get_changes(current, requested, previous)
    if changes.get("merged_into") not in {None, *manifest.names} - {class_id}:
        raise InputError("That class is no longer in use. Choose another.")
    changed = current.model_copy(update=changes)
    if changed.merged_into is not None or changed.removed:
        name = current.name
    elif class_id not in manifest.names:
        name = _choose_unused_name(manifest, _validate_name(changed.name))
    else:
        name = _validate_name(changed.name)
        existing_id = _find_active_id(manifest, name)
        if existing_id not in (None, class_id):
            raise InputError(
                f"There is already a class '{categories[existing_id].name}'. "
                "Choose another name, or merge the two."
            )
    categories[class_id] = changed.model_copy(update={"name": name})
    return _replace_classes(manifest, categories)


def _get_changes(
    current: ProjectClass, requested: ClassState, previous: ClassState | None
) -> dict[str, object]:
    changes = {}
    for field, value in requested.model_copy(update={"name": normalize_class_name(requested.name)}):
        current_value = getattr(current, field)
        previous_value = getattr(previous or current, field)
        if field == "name":
            previous_value = normalize_class_name(previous_value)
        if value in (current_value, previous_value):
            continue
        if current_value != previous_value:
            raise ConflictError(f"The class '{current.name}' was changed in another tab, and stays as it is.")
        changes[field] = value
    return changes


def _validate_name(name: str) -> str:
    name = normalize_class_name(name)
    if not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise InputError(f"A class needs a name of 1 to {MAX_NAME_LENGTH} characters.")
    return name


def _find_active_id(manifest: ProjectManifest, name: str) -> int | None:
    """Return the id of the active class `name`, preferring an exact match to a folded one."""
    names, folded_name = manifest.names, fold_name(name)
    matches = [class_id for class_id in names if fold_name(names[class_id]) == folded_name]
    return min(matches, key=lambda class_id: names[class_id] != name, default=None)


def _choose_unused_name(manifest: ProjectManifest, name: str) -> str:
    candidates = chain([name], (f"{name} ({number})" for number in count(2)))
    return next(candidate for candidate in candidates if _find_active_id(manifest, candidate) is None)


def _replace_classes(manifest: ProjectManifest, categories: dict[int, ProjectClass]) -> ProjectManifest:
    return manifest.model_copy(update={"classes": tuple(categories.values())})
