"""Resolution of image references whose paths come from another machine, another layout or a web tool.

A wrong match puts boxes on the wrong image, so a file with the same name is rejected if its directory names
indicate another camera, split or image type.
"""

import filecmp
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePath

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.path_hints import (
    DERIVED_DIRECTORY_PATTERN,
    UPLOAD_PREFIX,
    PathHints,
    PathParts,
    count_common_parts,
    get_directory_parts,
    infer_split_from_parts,
    is_same_suffix,
    is_specific_name,
    join_directories,
    parse_directories,
    remove_digits,
    score_directory,
    score_file_name,
    split_path,
    split_reference,
    strip_upload_prefix,
)
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.io.file_names import fold_file_name
from cascade_hqp.io.images import IMAGE_SUFFIXES

_KNOWN_SUFFIXES = IMAGE_SUFFIXES | {".txt", ".xml", ".json"}
_MAX_SCANNED_DIRECTORIES = 16


class FileIndex:
    """An index of files under `bases` by name, ignoring case, Unicode form and the path separator."""

    def __init__(self, files: Iterable[Path], bases: Iterable[Path] = ()) -> None:
        self.files = list(files)
        self._bases = [split_path(str(base)) for base in bases]
        self._by_stem: dict[str, dict[PathParts, list[Path]]] = defaultdict(dict)
        self._stems: dict[PathParts, set[str]] = defaultdict(set)
        self._ranking_cache: dict[PathHints, dict[PathParts, tuple[int, ...]]] = {}
        self._candidate_cache: dict[tuple[PathParts, PathHints], bool] = {}
        for file in self.files:
            directory = get_directory_parts(file)
            stem = fold_file_name(file.stem)
            self._by_stem[stem].setdefault(directory, []).append(file)
            self._stems[directory].add(stem)

    def find_files(
        self, references: Sequence[str], label_path: Path, split: str | None = None
    ) -> list[Path | None]:
        """Like `find_file`, but if any file is in its declared directory, matches in other directories are rejected."""
        matches = [self.find_file(reference, label_path, split) for reference in references]
        intact_path_kinds = set()
        relocated = []
        for index, (reference, file) in enumerate(zip(references, matches, strict=True)):
            declared, is_absolute = parse_directories(split_reference(reference)[0])
            if file and declared and declared[-1] in get_directory_parts(file):
                intact_path_kinds.add(is_absolute)
            elif file and declared and is_specific_name(declared[-1]) and not UPLOAD_PREFIX.match(file.name):
                relocated.append((index, is_absolute))
        rejected = {index for index, is_absolute in relocated if is_absolute in intact_path_kinds}
        return [None if index in rejected else file for index, file in enumerate(matches)]

    def find_file(
        self, reference: str, label_path: Path, split: str | None = None, *, any_suffix: bool = False
    ) -> Path | None:
        """Return the file that `reference` refers to. Its suffix, if any, must match unless `any_suffix` is set.

        Files with the same name are ranked by agreement with the directories in `reference`, then with the path
        of `label_path`, which contains the reference, then with `split`.

        Raises:
            InputError: If the top-ranked files differ in content.
        """
        directories, name = split_reference(reference)
        stem, suffix = os.path.splitext(fold_file_name(name))  # noqa: PTH122 - Paths are slow to make.
        if suffix not in _KNOWN_SUFFIXES or (any_suffix and stem + suffix in self._by_stem):
            stem, suffix = stem + suffix, ""
        stems = [stem]
        if stem not in self._by_stem:
            stems = self._find_upload_stems(stem)
            if stems:
                directories = ""  # The upload that renamed the file also moved it.
        hints = PathHints(*parse_directories(directories), get_directory_parts(label_path), split)
        files = [
            (directory, file)
            for candidate_stem in stems
            for directory in self._find_directories(candidate_stem, directories, hints)
            for file in self._by_stem[candidate_stem][directory]
            if not suffix
            or is_same_suffix(file.suffix, suffix)
            or (any_suffix and self._may_be_converted(file, suffix, hints))
        ]
        if len(files) < 2:
            return files[0][1] if files else None
        ranks = {
            file: (*score_directory(directory, hints), *score_file_name(file, name))
            for directory, file in files
        }
        top = max(ranks.values())
        best = [file for file, rank in ranks.items() if rank == top]
        if not all(have_same_content(best[0], other) for other in best[1:]):
            raise InputError(
                f"{label_path}: '{reference}' could be any of {format_truncated_list(best)}. "
                "Add the directory and extension to the name, or rename the files."
            )
        return best[0]

    def find_by_stem(self, reference: str) -> list[Path]:
        """Return the files with the stem of `reference`, in any directory."""
        directories = self._by_stem.get(fold_file_name(PurePath(split_reference(reference)[1]).stem), {})
        return [file for files in directories.values() for file in files]

    def _find_upload_stems(self, stem: str) -> list[str]:
        """Return the stems of `stem` before or after a Label Studio upload. Two uploads never match each other."""
        plain, is_upload = strip_upload_prefix(stem)
        return self._by_plain_stem.get((plain, not is_upload), [])

    def _may_be_converted(self, file: Path, suffix: str, hints: PathHints) -> bool:
        """Whether `file` may be a conversion of an image with `suffix`, rather than its mask, for example."""
        if suffix not in IMAGE_SUFFIXES or file.suffix.lower() not in IMAGE_SUFFIXES:
            return True
        directory = get_directory_parts(file)
        is_expected = (
            not is_specific_name(directory[-1])
            or directory[-1] in hints.label_parts
            or directory in self._bases
        )
        return is_expected and (directory, suffix, file.suffix.lower()) not in self._suffix_pairs

    def _find_directories(self, stem: str, declared: str, hints: PathHints) -> list[PathParts]:
        directories = self._by_stem[stem]
        literal = join_directories(hints.label_parts, declared)
        if literal in directories:
            return [literal]
        # With one directory per video every stem repeats, and testing all directories takes quadratic time.
        candidates = (
            self._rank_directories(hints) if len(directories) > _MAX_SCANNED_DIRECTORIES else directories
        )
        return [
            directory
            for directory in candidates
            if directory in directories and self._is_candidate(directory, hints)
        ]

    def _rank_directories(self, hints: PathHints) -> dict[PathParts, tuple[int, ...]]:
        """Rank directories by `score_directory`, best first. Of many, only those with a rare name in `hints`."""
        if hints not in self._ranking_cache:
            max_frequency = 2 * math.isqrt(len(self._stems))
            groups = [self._by_part.get(part, []) for part in (*hints.declared_parts, *hints.label_parts)]
            candidates = [directory for group in groups if len(group) <= max_frequency for directory in group]
            directories = (
                candidates if candidates and len(self._stems) > _MAX_SCANNED_DIRECTORIES else self._stems
            )
            ranks = {directory: score_directory(directory, hints)[:-1] for directory in directories}
            self._ranking_cache[hints] = dict(sorted(ranks.items(), key=lambda item: item[1], reverse=True))
        return self._ranking_cache[hints]

    def _is_candidate(self, directory: PathParts, hints: PathHints) -> bool:
        if (directory, hints) not in self._candidate_cache:
            is_other = self._contradicts_hints(directory, hints) or self._duplicates_closer_directory(
                directory, hints
            )
            self._candidate_cache[directory, hints] = not is_other
        return self._candidate_cache[directory, hints]

    def _contradicts_hints(self, directory: PathParts, hints: PathHints) -> bool:
        """Whether `directory` names another camera, split or image type than `hints` does."""
        declared = hints.declared_parts
        common_length = count_common_parts(directory, hints.label_parts)
        depth = self._get_base_depth(directory)
        extra_parts = [
            part
            for part in directory[max(common_length, depth) :]
            if part not in (*declared, *hints.label_parts[common_length:])
        ]
        if any(map(DERIVED_DIRECTORY_PATTERN.fullmatch, extra_parts)):
            return True
        split = infer_split_from_parts(directory[max(common_length, depth - 1) :])
        declared_split = infer_split_from_parts(declared[-2:])
        known_splits = {*self._split_names, infer_split_from_parts(hints.label_parts[common_length:])} - {
            None
        }
        is_other_split = split not in (None, declared_split, hints.split)
        if is_other_split and (declared_split or hints.split in known_splits):
            return True
        common_suffix_length = count_common_parts(directory[::-1], declared[::-1])
        missing_parts = declared[: len(declared) - common_suffix_length]
        if missing_parts and declared[-common_suffix_length - 1 :] in self._path_suffixes:
            return True  # The declared directory exists, without the file.
        if hints.is_absolute:  # The leading components of another machine's path are irrelevant.
            missing_parts = missing_parts[-1:]
            extra_parts = [part for part in extra_parts if len(self._by_part[part]) < len(self._stems)]
        extra_parts = list(filter(is_specific_name, extra_parts))
        label_only_parts = [
            part
            for part in hints.label_parts[common_length:]
            if part not in directory and is_specific_name(part)
        ]
        return bool(extra_parts) and (
            any(is_specific_name(part) and part not in directory for part in missing_parts)
            or any(
                part in self._by_part or remove_digits(part) in map(remove_digits, extra_parts)
                for part in label_only_parts
            )
        )

    def _duplicates_closer_directory(self, directory: PathParts, hints: PathHints) -> bool:
        """Whether `directory` repeats the stems of a higher-ranked directory, as masks and backups do."""
        if directory in self._directories_with_repeated_stems:
            rank = score_directory(directory, hints)[:-1]
            stems = self._stems[directory]
            for other, other_rank in self._rank_directories(hints).items():
                if other_rank <= rank:
                    break
                if 2 * len(stems & self._stems[other]) >= min(len(stems), len(self._stems[other])):
                    return True
        return False

    def _get_base_depth(self, directory: PathParts) -> int:
        return max((len(base) for base in self._bases if directory[: len(base)] == base), default=0)

    @cached_property
    def _by_part(self) -> dict[str, list[PathParts]]:
        groups = defaultdict(list)
        for directory in self._stems:
            for part in set(directory[self._get_base_depth(directory) :]):
                groups[part].append(directory)
        return dict(groups)

    @cached_property
    def _by_plain_stem(self) -> dict[tuple[str, bool], list[str]]:
        groups = defaultdict(list)
        for stem in self._by_stem:
            groups[strip_upload_prefix(stem)].append(stem)
        return groups

    @cached_property
    def _path_suffixes(self) -> set[PathParts]:
        return {directory[start:] for directory in self._stems for start in range(len(directory))}

    @cached_property
    def _split_names(self) -> set[str | None]:
        return {
            infer_split_from_parts(directory[max(self._get_base_depth(directory) - 1, 0) :])
            for directory in self._stems
        }

    @cached_property
    def _suffix_pairs(self) -> set[tuple[PathParts, str, str]]:
        """The extensions under which one stem appears twice in a directory."""
        return {
            (directory, first.suffix.lower(), second.suffix.lower())
            for directories in self._by_stem.values()
            for directory, files in directories.items()
            for first, second in itertools.permutations(files, 2)
        }

    @cached_property
    def _directories_with_repeated_stems(self) -> set[PathParts]:
        return {
            directory
            for directories in self._by_stem.values()
            if len(directories) > 1
            for directory in directories
        }


def have_same_content(first: Path, second: Path) -> bool:
    """Whether both files exist and have the same bytes."""
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)
