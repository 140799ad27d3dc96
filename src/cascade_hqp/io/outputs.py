"""Output directories and files: ownership, resumption and protection of inputs."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.atomic import PARTIAL_PREFIX, create_staging_directory, reset_file_modes, write_file
from cascade_hqp.io.file_names import fold_file_name

_MARKER_NAME = ".cascade-hqp"
_OWNER_FILE_NAME = "owner.json"
# Entries that file managers and file systems create in otherwise empty directories.
_IGNORED_NAMES = frozenset({_MARKER_NAME, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"})

AnyPath = str | os.PathLike[str]


def prepare_outputs(
    outputs: Iterable[Path | None],
    *,
    inputs: Iterable[AnyPath | None],
    overwrite: bool,
    is_earlier_output: Callable[[Path], bool] = lambda path: path.suffix == ".html",
) -> None:
    """Raise if an output file exists, is repeated or is an input. Then create the parent directories.

    Args:
        inputs: Files and directories that the command reads. Every file in such a directory is an input too.
        is_earlier_output: Recognises the command's own files, which may be replaced inside an input directory.
    """
    output_paths = list(filter(None, outputs))
    sources = [Path(path) for path in filter(None, inputs)]
    protect_inputs(output_paths, [path for path in sources if path.is_file()])
    protect_inputs([path for path in output_paths if path.is_file() and not is_earlier_output(path)], sources)
    seen_names = set()
    for path in output_paths:
        name = fold_file_name(str(path.resolve()))
        if name in seen_names:
            raise InputError(f"{path} is also another output. Choose another path.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not an ordinary file. Choose another path.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} already exists. Choose another path, or pass --overwrite.")
        seen_names.add(name)
    for path in output_paths:
        path.parent.mkdir(parents=True, exist_ok=True)


def protect_inputs(outputs: Iterable[Path], inputs: Iterable[AnyPath]) -> None:
    """Raise if an output is one of `inputs`, or a file inside one, under any link or spelling."""
    existing = {_get_file_identity(path): path for path in outputs}
    existing.pop(None, None)
    pending = [Path(path) for path in inputs]
    seen = set()
    while existing and pending:
        path = pending.pop()
        identity = _get_file_identity(path)
        if identity is None or identity in seen:
            continue
        if identity in existing:
            raise InputError(f"{existing[identity]} would replace the input {path}. Choose another path.")
        seen.add(identity)
        with suppress(NotADirectoryError, PermissionError):
            pending.extend(path.iterdir())


@dataclass
class _OwnerRecord:
    """The contents of `owner.json`, whose keys are these field names.

    Attributes:
        plan: The `run_config` of `OutputDirectory.acquire`.
        results: The names that `commit_files` has moved into the directory, or is about to.
        placed: Whether the last `commit_files` completed.
    """

    command: str
    plan: dict[str, Any] | None
    results: list[str] = field(default_factory=list)
    placed: bool = False


class OutputDirectory:
    """The output directory of one command. A hidden marker in it records the command and its `run_config`.

    It must be new, empty, or left unfinished by the same command with the same `run_config`. Until
    `mark_finished` is called, the command can reopen it. The directory is never replaced, and keeps its mode.

    Attributes:
        work_directory: A hidden directory for the state that a later run resumes from.
        overwrite: Also accept a directory with the user's files or this command's, but not another command's.
    """

    def __init__(self, path: AnyPath, command: str, *, overwrite: bool = False) -> None:
        self.path = Path(path)
        self.command = command
        self.overwrite = overwrite
        self._marker = self.path / _MARKER_NAME
        self.work_directory = self._marker / "work"
        self._has_user_files = False
        self._is_released = False

    def check_usable(self, run_config: Mapping[str, Any] | None = None) -> bool:
        """Raise unless the directory may be used, and return whether it holds a run to resume. Writes nothing.

        Args:
            run_config: The settings that determine the result, as JSON values. None matches any run.
        """
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise InputError(
                f"{self.path} already exists and is not a directory. Choose a new or empty directory."
            )
        # List first, because a concurrent process writes its marker before its files.
        contents = _list_contents(self.path)
        owner = _read_owner(self.path)
        if not contents and (owner is None or owner.placed or not self._has_work_files()):
            return False
        if owner and owner.command != self.command:
            raise InputError(f"{self.path} holds the output of `{owner.command}`. Choose another directory.")
        if self.overwrite:
            return False
        if owner is None or (owner.plan is None and set(contents) - set(owner.results)):
            raise InputError(f"{self.path} already exists and has files. Choose a new or empty directory.")
        changes = (
            [] if run_config is None else _describe_changes(owner.plan or {}, _normalize_json(run_config))
        )
        if changes:
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Repeat that run's command to resume it, or choose another directory."
            )
        return True

    @contextmanager
    def acquire(self, run_config: Mapping[str, Any] | None = None, *, process: int = 0) -> Iterator[bool]:
        """Lock, check and mark the directory, and yield whether it holds a run to resume.

        If the block fails before writing anything, the marker and a newly created directory are removed.

        Args:
            run_config: As for `check_usable`. Without one, only files that came through `commit_files` count as the
                command's.
            process: The rank under `accelerate launch`. The main process's lock keeps other launches out.
        """
        self.check_usable(run_config)
        is_new = not self.path.exists()
        self._is_released = False
        self._marker.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._marker / f"process-{process}.lock").acquire(timeout=0)
        except Timeout as error:
            raise InputError(f"Another run is writing to {self.path}. Wait for it, or stop it.") from error
        try:
            with lock:
                with self.create_step_lock():
                    is_resuming = self._write_marker(run_config, is_main=process == 0)
                try:
                    yield is_resuming
                except BaseException:
                    self._is_released |= (
                        process == 0 and not _list_contents(self.path) and not self._has_work_files()
                    )
                    raise
        finally:
            # After the lock is released, because Windows cannot delete an open file.
            if self._is_released or (self._has_user_files and process == 0):
                shutil.rmtree(self._marker, ignore_errors=True)
                if is_new and not _list_contents(self.path):
                    with suppress(OSError):
                        self.path.rmdir()

    def create_step_lock(self) -> FileLock:
        """Return a lock for a short step that only one process of the launch may take at a time."""
        return FileLock(self._marker / "step.lock")

    @contextmanager
    def stage_files(self, *, final_file: str | None = None) -> Iterator[Path]:
        """Yield an empty hidden directory. If the block succeeds, its contents go through `commit_files`.

        Args:
            final_file: The file that marks a complete result, such as `config.json`. It is moved last.
        """
        with create_staging_directory(self._marker) as staging:
            yield staging
            reset_file_modes(staging)
            self.commit_files(
                *sorted(staging.iterdir(), key=lambda path: (path.name == final_file, path.is_file()))
            )

    def commit_files(self, *paths: Path) -> None:
        """Move `paths` into the directory, in order. Without `overwrite`, only earlier results are replaced."""
        owner = _read_owner(self.path) or _OwnerRecord(self.command, None)
        for target in (self.path / path.name for path in paths):
            if os.path.lexists(target) and target.name not in owner.results and not self.overwrite:
                raise InputError(f"{target} is not from this run. Move it away and repeat the command.")
        owner.results = sorted({*owner.results, *(path.name for path in paths)})
        self._write_owner(replace(owner, placed=False))
        for path in paths:
            if path.is_dir() and (self.path / path.name).is_dir():
                shutil.rmtree(self.path / path.name)
            path.replace(self.path / path.name)
        self._write_owner(replace(owner, placed=True))

    def mark_finished(self) -> None:
        """Delete the marker and `work_directory`, after which no run can reopen the directory."""
        (self._marker / _OWNER_FILE_NAME).unlink(missing_ok=True)
        self._is_released = True

    def _write_marker(self, run_config: Mapping[str, Any] | None, *, is_main: bool) -> bool:
        is_resuming = self.check_usable(run_config)
        owner = _read_owner(self.path)
        # Never record ownership of a directory with the user's files: a killed run would leave the record.
        self._has_user_files = owner is None and bool(_list_contents(self.path))
        if is_main and not self._has_user_files:
            for partial in list(self.path.rglob(f"{PARTIAL_PREFIX}*")):
                if self.work_directory not in partial.parents:  # Other processes may be writing there.
                    shutil.rmtree(partial, ignore_errors=True)
        if not is_resuming and self._has_work_files() and (self.overwrite or owner is None or owner.placed):
            shutil.rmtree(self.work_directory)
        if not is_resuming:
            self._write_owner(
                _OwnerRecord(self.command, None if run_config is None else _normalize_json(run_config))
            )
        self.work_directory.mkdir(exist_ok=True)
        return is_resuming

    def _has_work_files(self) -> bool:
        return any(files for _, _, files in os.walk(self.work_directory))

    def _write_owner(self, owner: _OwnerRecord) -> None:
        if not self._has_user_files:
            write_file(self._marker / _OWNER_FILE_NAME, json.dumps(asdict(owner)))


@contextmanager
def create_output_directory(path: AnyPath, command: str, *, final_file: str | None = None) -> Iterator[Path]:
    """Yield a hidden directory whose contents appear in `path`, new or empty, only if the block succeeds."""
    directory = OutputDirectory(path, command)
    with directory.acquire():
        with directory.stage_files(final_file=final_file) as staging:
            yield staging
        directory.mark_finished()


def _list_contents(directory: Path) -> list[str]:
    names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    return [name for name in names if name not in _IGNORED_NAMES and not name.startswith(PARTIAL_PREFIX)]


def _read_owner(directory: Path) -> _OwnerRecord | None:
    try:
        return _OwnerRecord(**json.loads((directory / _MARKER_NAME / _OWNER_FILE_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _normalize_json(run_config: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(dict(run_config), default=str))


def _describe_changes(old_config: Mapping[str, Any], new_config: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {old_config.get(key)!r:.60}, now {new_config.get(key)!r:.60}"
        for key in {**old_config, **new_config}
        if old_config.get(key) != new_config.get(key)
    ]


def _get_file_identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
