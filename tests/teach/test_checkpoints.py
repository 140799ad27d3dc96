import shutil
from pathlib import Path

import pytest

from cascade_hqp.teach.checkpoints import save_checkpoint
from cascade_hqp.teach.store import Store

PROJECT = Path("project")


def write_files(directory, **contents):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in contents.items():
        (directory / name).write_text(text)


def save_files(**contents):
    save_checkpoint(Store(PROJECT), lambda directory: write_files(directory, **contents))


def read_files(name):
    return {path.name: path.read_text() for path in (PROJECT / name).iterdir()}


def test_a_save_replaces_only_the_files_of_the_previous_save():
    save_files(config="1", weights="1", obsolete="1")
    write_files(PROJECT / "model", notes="the user's")
    save_files(config="2", weights="2")
    assert read_files("model") == {"config": "2", "weights": "2", "notes": "the user's"}


@pytest.mark.parametrize("saved_before", [False, True])
def test_a_users_model_is_kept_whole(saved_before):
    if saved_before:
        save_files(config="1", weights="1")
    write_files(PROJECT / "model", config="1", weights="the user's")
    for version in "23":
        save_files(config=version, weights=version)
    assert read_files("model") == {"config": "1", "weights": "the user's"}
    assert read_files("model-teach") == {"config": "3", "weights": "3"}

    shutil.rmtree(PROJECT / "model")
    save_files(config="4", weights="4")
    assert read_files("model") == {"config": "4", "weights": "4"}


def test_an_interrupted_save_is_completed_in_the_same_directory(monkeypatch):
    save_files(config="1", weights="1")
    replace_path = Path.replace

    def fail_on_weights(path, target):
        if target.name == "weights":
            raise OSError("interrupted")
        return replace_path(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_on_weights)
        with pytest.raises(OSError, match="interrupted"):
            save_files(config="2", weights="2")
    assert read_files("model") == {"config": "2", "weights": "1"}
    save_files(config="3", weights="3")
    assert read_files("model") == {"config": "3", "weights": "3"}
