import itertools
import os
import shutil
import weakref
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from datasets import Features, Value
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.rows import create_image_cells, create_objects_cell
from cascade_hqp.data.schema import create_detection_features
from cascade_hqp.synthesis import run
from cascade_hqp.synthesis.run import SynthesisConfig, SynthesisStage, run_synthesis


def filter_rows(rows, events):
    """Rejects rows 2 and 3, which are a whole shard, and row 7."""
    kept = [row for row in rows if row["image_id"] not in (2, 3, 7)]
    events["Rejected"] += len(rows) - len(kept)
    return kept


def draw_rows(rows, events):
    objects = create_objects_cell(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([0]))
    image = Image.new("RGB", (4, 4))
    return [{**row, **create_image_cells(image, row["image_id"], 90), "objects": objects} for row in rows]


def create_config(names=("thing",), **changes):
    features = Features({**create_detection_features(names), "seed": Value("int64")})
    stages = [SynthesisStage("sift", lambda: filter_rows), SynthesisStage("draw", lambda: draw_rows)]
    return replace(
        SynthesisConfig(
            "synthesize", 9, 0, 2, stages, features, {"colour": "red"}, "Things", "About things."
        ),
        **changes,
    )


def mock_process_state(monkeypatch, index, count):
    state = SimpleNamespace(process_index=index, num_processes=count, is_local_main_process=True)
    monkeypatch.setattr(run, "get_process_state", lambda: state)


def test_interrupted_run_resumes_without_lost_or_duplicate_rows(read_rows, tmp_path, monkeypatch):
    run_synthesis(create_config(), tmp_path / "whole")
    expected = read_rows(tmp_path / "whole")
    assert [row["image_id"] for row in expected] == [0, 1, 4, 5, 6, 8]
    real_replace = os.replace
    writes_left = 0

    def replace_or_stop(*args):
        nonlocal writes_left
        writes_left -= 1
        if writes_left == 0:
            raise KeyboardInterrupt
        real_replace(*args)

    monkeypatch.setattr(os, "replace", replace_or_stop)
    for stop_at in itertools.count(1):
        directory = tmp_path / str(stop_at)
        writes_left = stop_at
        with suppress(KeyboardInterrupt):
            run_synthesis(create_config(), directory)
            break
        assert read_rows(directory) in ([], expected)
        assert run_synthesis(create_config(), directory).events == {"Rejected": 3}
        assert read_rows(directory) == expected
        assert (directory / "README.md").read_text() == (tmp_path / "whole/README.md").read_text()
    assert stop_at > 20


@pytest.mark.parametrize(
    ("removed", "redrawn"), [("*", 6), ("data", 6), ("data/*", 6), ("data/*2.parquet", 2), ("README.md", 0)]
)
def test_regenerates_only_deleted_files(removed, redrawn, read_rows, tmp_path):
    summary = run_synthesis(create_config(), tmp_path)
    rows = read_rows(tmp_path)
    card = (tmp_path / "README.md").read_text()
    for path in list(tmp_path.glob(removed)):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    drawn = []

    def record_and_draw(rows, events):
        drawn.extend(rows)
        return draw_rows(rows, events)

    recording_stage = SynthesisStage("draw", lambda: record_and_draw)

    assert (
        run_synthesis(
            create_config(stages=[SynthesisStage("sift", lambda: filter_rows), recording_stage]), tmp_path
        )
        == summary
    )
    assert (read_rows(tmp_path), (tmp_path / "README.md").read_text(), len(drawn)) == (rows, card, redrawn)


def test_modified_shard_raises_error_and_is_kept(tmp_path):
    run_synthesis(create_config(), tmp_path)
    shard = tmp_path / "data/train-00000.parquet"
    shard.write_bytes(b"edited")

    with pytest.raises(InputError, match=r"train-00000\.parquet has changed"):
        run_synthesis(create_config(), tmp_path)
    assert shard.read_bytes() == b"edited"


def test_resumes_with_different_process_count(read_rows, tmp_path, monkeypatch):
    run_synthesis(create_config(), tmp_path / "alone")
    mock_process_state(monkeypatch, 1, 3)
    assert run_synthesis(create_config(), tmp_path / "shared") is None
    assert not (tmp_path / "shared/data").exists()

    mock_process_state(monkeypatch, 0, 1)
    assert run_synthesis(create_config(), tmp_path / "shared").images == 6
    assert read_rows(tmp_path / "shared") == read_rows(tmp_path / "alone")


def test_loads_one_model_at_a_time_and_none_when_finished(tmp_path, monkeypatch):
    monkeypatch.undo()  # Collect garbage for real.
    loaded = []

    def create_loader(transform):
        def load():
            assert all(model() is None for model in loaded)
            model = torch.nn.Identity()
            model.cycle = [model]
            loaded.append(weakref.ref(model))
            return lambda rows, events: transform(model(rows), events)

        return load

    config = create_config(
        stages=[
            SynthesisStage("sift", create_loader(filter_rows)),
            SynthesisStage("draw", create_loader(draw_rows)),
        ]
    )

    assert run_synthesis(config, tmp_path) == run_synthesis(config, tmp_path)
    assert len(loaded) == 2
    assert not list(tmp_path.glob("**/*.rows"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 0, now 1"),
        ({"count": 10}, "count was 9"),
        ({"settings": {}}, "colour was 'red'"),
    ],
)
def test_rejects_changed_settings_without_writing(changes, message, read_rows, tmp_path):
    run_synthesis(create_config(), tmp_path)
    before = read_rows(tmp_path)

    with pytest.raises(InputError, match=message):
        run_synthesis(create_config(**changes), tmp_path)
    assert read_rows(tmp_path) == before


def test_rejects_nonempty_or_locked_directory(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        run_synthesis(create_config(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]

    second_run = SynthesisStage("sift", lambda: run_synthesis(create_config(), tmp_path / "busy"))
    with pytest.raises(InputError, match="Another run"):
        run_synthesis(create_config(stages=[second_run]), tmp_path / "busy")


def test_card_escapes_class_names(tmp_path):
    run_synthesis(create_config(names=["<b>[x](y)"]), tmp_path)

    assert "| &#60;b&#62;&#91;x&#93;&#40;y&#41;" in (tmp_path / "README.md").read_text()
