"""`publish`: repository checks, upload and error translation for the Hub API."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import batched
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, HTTPError
from huggingface_hub.utils import hf_raise_for_status, validate_repo_id

from cascade_hqp.core.errors import InputError
from cascade_hqp.hub.contents import TRAINING_ARTIFACTS, collect_upload_contents
from cascade_hqp.io.caches import create_temporary_directory
from cascade_hqp.io.cards import CARD_NAME, create_model_card_data

# Patterns of previously uploaded files that would be loaded together with the new ones.
_STALE_PATTERNS = {"dataset": ["data/*.parquet"], "model": ["model*.safetensors*", *TRAINING_ARTIFACTS]}
# The Hub times out on commits of many thousand files.
_MAX_OPERATIONS_PER_COMMIT = 1000


def publish(
    folder: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool = True,
    overwrite: bool = False,
    sam_model: str | None = None,
) -> str:
    """Upload a checkpoint or a Parquet dataset, with its card, and return the repository's URL.

    A copy without local paths and image metadata is uploaded. The directory `folder` is not modified.

    Args:
        private: Must match the visibility of an existing repository, which is never changed.
        overwrite: Allow a repository that already has files. Shards that `folder` lacks are then removed.
        sam_model: The Hub's name for the SAM that the checkpoint has as a local directory or file.
    """
    contents = collect_upload_contents(Path(folder), sam_model)
    kind = contents.kind
    card = contents.rewritten.get(CARD_NAME)
    for name in filter(None, (repo_id, sam_model)):
        _require_repo_name(name)
    if get_token() is None:
        raise InputError(
            "Publishing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN."
        )
    api = HfApi()
    with _translate_hub_errors(repo_id):
        if card is not None:
            _validate_card(api, card, kind, Path(folder, CARD_NAME))
        if "/" in repo_id and api.repo_exists(repo_id, repo_type=kind):  # Before the slow copy.
            _require_compatible_repo(api, repo_id, kind, private=private, overwrite=overwrite)
    with create_temporary_directory() as copy:
        contents.write_copy(copy)
        with _translate_hub_errors(repo_id):
            url = api.create_repo(repo_id, repo_type=kind, private=private, exist_ok=True)
            existing = _require_compatible_repo(api, url.repo_id, kind, private=private, overwrite=overwrite)
            if card is None and CARD_NAME not in existing:
                (copy / CARD_NAME).write_text(_format_default_card(url.repo_id), encoding="utf-8")
            _upload_directory(api, url.repo_id, kind, copy, existing)
    return str(url)


def _upload_directory(
    api: HfApi, repo_id: str, kind: str, directory: Path, existing_files: list[str]
) -> None:
    """Transfer all large files, then commit them, so that an interrupted transfer changes nothing.

    `HfApi.upload_directory` commits while it transfers, and deletes in its first commit. Here, if several commits
    are needed, the card follows the files that it lists and the deletions come last.
    """
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    names = sorted(paths, key=lambda name: (name == CARD_NAME, name))
    additions = [CommitOperationAdd(name, paths[name]) for name in names]
    deletions = [
        CommitOperationDelete(name, is_folder=False)
        for name in existing_files
        if name not in paths and any(fnmatchcase(name, pattern) for pattern in _STALE_PATTERNS[kind])
    ]
    api.preupload_lfs_files(repo_id, additions, repo_type=kind)
    message = f"Upload the {kind} with cascade-hqp"
    operations: list[CommitOperationAdd | CommitOperationDelete] = [*additions, *deletions]
    for batch in batched(operations, _MAX_OPERATIONS_PER_COMMIT):
        api.create_commit(repo_id, batch, repo_type=kind, commit_message=message)


def _require_repo_name(name: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(f"'{name}' is not a repository name such as owner/name. {error}") from error


def _validate_card(api: HfApi, card: str, kind: str, path: Path) -> None:
    # Not `RepoCard.validate`: in huggingface-hub 1 it sends the card to the public Hub, whatever `HF_ENDPOINT` is.
    response = get_session().post(
        f"{api.endpoint}/api/validate-yaml",
        json={"repoType": kind, "content": card},
        headers={"Accept": "text/plain"},
    )
    if response.status_code == 400:
        raise InputError(
            f"The Hub rejects the metadata of {path}: {response.text}\nCorrect the lines between the two `---`."
        )
    hf_raise_for_status(response)


def _require_compatible_repo(
    api: HfApi, repo_id: str, kind: str, *, private: bool, overwrite: bool
) -> list[str]:
    """Raise if the repository conflicts with `private` or `overwrite`, and otherwise return its files."""
    info = api.repo_info(repo_id, repo_type=kind)
    if bool(info.private) != private:
        state, advice = ("private", "Leave out --public") if info.private else ("public", "Pass --public")
        raise InputError(f"'{repo_id}' already exists and is {state}. {advice}, or choose another name.")
    files = api.list_repo_files(repo_id, repo_type=kind)
    if not overwrite and set(files) - {".gitattributes"}:
        raise InputError(
            f"'{repo_id}' already has files. Pass --overwrite to replace them, or choose another name."
        )
    return files


@contextmanager
def _translate_hub_errors(repo_id: str) -> Iterator[None]:
    retry_advice = "repeat the command, with --overwrite if some files went up."
    try:
        yield
    except InputError:
        raise
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429:
            raise InputError(
                f"The Hub limits requests (429). Wait a few minutes, then {retry_advice}"
            ) from error
        if status >= 500:
            raise InputError(
                f"The Hub is unavailable ({status}). Wait a little, then {retry_advice}"
            ) from error
        cause = error.server_message or str(error).strip().partition("\n")[0]
        advice = (
            "\nCheck the owner, and that your token may write there." if status in (401, 403, 404) else ""
        )
        raise InputError(f"The Hub refused '{repo_id}' ({status}): {cause}{advice}") from error
    except json.JSONDecodeError as error:  # The client parses some replies before it checks their status.
        raise InputError(
            f"The Hub, or a proxy, is unavailable: it sent an error page. Later, {retry_advice}"
        ) from error
    except (HTTPError, ConnectionError, TimeoutError) as error:
        raise InputError(
            f"The connection to the Hub failed ({error}). Check it, then {retry_advice}"
        ) from error
    except (ValueError, RuntimeError) as error:  # How the client reports the failures of large uploads.
        raise InputError(
            f"The upload to '{repo_id}' failed: {error}\nFix the cause, then {retry_advice}"
        ) from error


def _format_default_card(repo_id: str) -> str:
    return (
        f"---\n{create_model_card_data().to_yaml()}\n---\n\n# {repo_id.rpartition('/')[2]}\n\nAn object detector.\n\n"
        "```python\nimport cascade_hqp\nfrom transformers import pipeline\n\n"
        f'print(pipeline("object-detection", "{repo_id}")("photo.jpg"))\n```\n'
    )
