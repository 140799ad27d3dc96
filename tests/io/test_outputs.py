import os
import shutil
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.atomic import write_atomically, write_file
from cascade_hqp.io.output_names import UniqueNameAllocator, find_unused_path
from cascade_hqp.io.outputs import OutputDirectory, create_output_directory, prepare_outputs


def read_tree(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def create_unfinished_run(path, command="train", plan=None):
    directory = OutputDirectory(path, command)
    with directory.acquire(plan or {"seed": 1}):
        (directory.work_directory / "progress").write_text("half")
    return directory


def test_writes_file_atomically_and_preserves_mode(tmp_path):
    path = tmp_path / "scores.json"
    path.write_text("old")
    path.chmod(0o600)

    with pytest.raises(KeyboardInterrupt), write_atomically(path) as partial:  # noqa: PT012
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert (path.read_text(), read_tree(tmp_path)) == ("old", ["scores.json"])

    write_file(path, "né")
    assert (path.read_bytes(), get_mode(path)) == (b"n\xc3\xa9", 0o600)


def test_fills_current_directory_with_default_modes(tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    output_directory.mkdir(mode=0o700)
    (output_directory / ".DS_Store").touch()
    (tmp_path / "ordinary").touch()
    inode = output_directory.stat().st_ino
    monkeypatch.chdir(output_directory)

    with create_output_directory(".", "convert") as staging:
        (staging / "data").mkdir()
        (staging / "data" / "model.safetensors").touch(mode=0o600)

    assert read_tree(output_directory) == [".DS_Store", "data", "data/model.safetensors"]
    assert (output_directory.stat().st_ino, get_mode(output_directory)) == (inode, 0o700)
    assert get_mode(output_directory / "data" / "model.safetensors") == get_mode(tmp_path / "ordinary")


def test_removes_directory_after_immediate_failure(tmp_path):
    with pytest.raises(ZeroDivisionError), create_output_directory(tmp_path / "out", "convert") as staging:  # noqa: PT012
        (staging / "half").touch()
        raise ZeroDivisionError
    assert read_tree(tmp_path) == []


@pytest.mark.parametrize("name", [".run/plan.json", "README.md", ".cascade-hqp-notes"])
def test_rejects_non_empty_directory(tmp_path, name):
    write_file(tmp_path / name, "{}")
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match="already exists"), OutputDirectory(tmp_path, "train").acquire({}):
        pass
    assert read_tree(tmp_path) == before


def test_resumes_only_same_command_and_run_config(tmp_path):
    directory = create_unfinished_run(tmp_path)

    with pytest.raises(InputError, match="output of `train`"):
        OutputDirectory(tmp_path, "label", overwrite=True).check_usable()
    with pytest.raises(InputError, match="seed was 1, now 2"):
        directory.check_usable({"seed": 2})
    with directory.acquire({"seed": 1}) as resuming:
        assert resuming
        assert (directory.work_directory / "progress").read_text() == "half"
        with directory.stage_files() as staging:
            (staging / "config.json").touch()
        directory.mark_finished()

    assert read_tree(tmp_path) == ["config.json"]
    with pytest.raises(InputError, match="already exists"):
        directory.check_usable({"seed": 1})


def test_locks_directory_per_rank(tmp_path):
    with OutputDirectory(tmp_path, "label").acquire({"seed": 1}):
        with pytest.raises(InputError, match="Another run"), OutputDirectory(tmp_path, "train").acquire({}):
            pass
        with OutputDirectory(tmp_path, "label").acquire({"seed": 1}, process=1) as resuming:
            assert not resuming


def test_restarts_in_emptied_directory(tmp_path):
    directory = create_unfinished_run(tmp_path, "label")
    with directory.acquire({"seed": 1}), directory.stage_files() as staging:
        (staging / "data").mkdir()
    assert directory.check_usable({"seed": 1})
    (tmp_path / "data").rmdir()

    with directory.acquire({"seed": 2}) as resuming:
        assert (resuming, read_tree(directory.work_directory)) == (False, [])


def test_preserves_file_added_during_run(tmp_path):
    directory = create_unfinished_run(tmp_path)
    (tmp_path / "README.md").write_text("mine")
    with (
        pytest.raises(InputError, match="not from this run"),
        directory.acquire(),
        directory.stage_files() as staging,
    ):
        (staging / "README.md").write_text("generated")
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize("step", range(5))
def test_resumes_after_kill_at_each_step(tmp_path, monkeypatch, step):
    def write(path):
        with create_output_directory(path, "convert", final_file="README.md") as staging:
            (staging / "README.md").touch()
            (staging / "data").mkdir()
            (staging / "data" / "shard").touch()

    def replace(source, target):
        if next(steps) == step:  # A kill leaves what is on the disk at this moment.
            shutil.copytree(tmp_path / "out", tmp_path / "killed")
        os.replace(source, target)  # noqa: PTH105

    steps = iter(range(100))
    monkeypatch.setattr(Path, "replace", replace)
    write(tmp_path / "out")
    write(tmp_path / "killed")

    assert read_tree(tmp_path / "killed") == ["README.md", "data", "data/shard"]


def test_records_no_owner_when_overwriting_user_directory(tmp_path):
    write_file(tmp_path / "a.jpg", "")
    directory = OutputDirectory(tmp_path, "detect", overwrite=True)
    with directory.acquire({}):
        with directory.stage_files() as staging:
            (staging / "drawn.jpg").touch()
        with pytest.raises(InputError, match="already exists"):  # As a later run would find it after a kill.
            OutputDirectory(tmp_path, "detect").check_usable({})

    assert read_tree(tmp_path) == ["a.jpg", "drawn.jpg"]


@pytest.mark.parametrize("name", ["model/config.json", "model/../model/config.json", "soft", "hard", "blob"])
def test_protects_inputs_under_any_path_alias(tmp_path, name):
    write_file(tmp_path / "model" / "config.json", "{}")
    write_file(tmp_path / "blob", "weights")
    (tmp_path / "model" / "weights").symlink_to(tmp_path / "blob")
    (tmp_path / "model" / "loop").symlink_to(tmp_path / "model")
    (tmp_path / "soft").symlink_to(tmp_path / "model" / "config.json")
    (tmp_path / "hard").hardlink_to(tmp_path / "model" / "config.json")

    with pytest.raises(InputError, match="would replace the input"):
        prepare_outputs([tmp_path / name], inputs=[tmp_path / "model", "owner/name", None], overwrite=True)


def test_overwrites_report_inside_input_directory(tmp_path):
    report = tmp_path / "report.html"
    report.touch()
    prepare_outputs([report, tmp_path / "new" / "scores.json"], inputs=[tmp_path], overwrite=True)

    assert (read_tree(tmp_path), find_unused_path(report).name) == (["new", "report.html"], "report-2.html")
    with pytest.raises(InputError, match="pass --overwrite"):
        prepare_outputs([report], inputs=[tmp_path], overwrite=False)
    with pytest.raises(InputError, match="another output"):
        prepare_outputs([tmp_path / "a.json", tmp_path / "A.json"], inputs=[], overwrite=True)


def test_numbers_duplicate_names_from_two():
    names = UniqueNameAllocator()
    existing = [names.allocate_name(stem, ".jpg") for stem in ("a", "a-2", "A", "é", "e\u0301")]
    assert existing == ["a.jpg", "a-2.jpg", "A-3.jpg", "é.jpg", "e\u0301-2.jpg"]


@given(st.lists(st.text("aA-23", max_size=4)))
def test_allocates_unique_names(stems):
    names = UniqueNameAllocator()
    assert len({names.allocate_name(stem).lower() for stem in stems}) == len(stems)
