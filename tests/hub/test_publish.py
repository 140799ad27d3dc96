import io
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import load_dataset
from PIL import ExifTags, Image
from transformers import pipeline

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.writers import save_detection_dataset
from cascade_hqp.hub import publish, upload
from cascade_hqp.hub.contents import collect_upload_contents
from tests.support.files import format_coco_json, write_file, write_image
from tests.support.mock_hub import MockRepository, serve_mock_hub
from tests.support.nano import save_tiny_nano
from tests.support.tiny import create_noise_image, save_tiny_checkpoint


@pytest.fixture
def hub():
    with serve_mock_hub() as server:
        yield server


@pytest.fixture
def dataset(tmp_path):
    boxes = {f"{index}.jpg": [(1, (index, 2, 30, 20))] for index in range(3)}
    for name in boxes:
        write_image(tmp_path / "coco" / name)
    write_file(tmp_path / "coco" / "labels.json", format_coco_json(boxes, {1: "cat"}))
    save_detection_dataset(load_detection_dataset(tmp_path / "coco"), tmp_path / "dataset")
    return tmp_path / "dataset"


def test_uploads_private_dataset(hub, dataset, cli, read_rows):
    result = cli("publish", dataset, "shapes")

    assert f"privately at {hub.url}/datasets/me/shapes" in result.stdout
    repo = hub.repos["dataset", "me/shapes"]
    assert repo.private
    assert set(repo.files) == {".gitattributes", "README.md", "data/train-00000.parquet"}
    assert load_dataset("me/shapes")["train"]["objects"] == [row["objects"] for row in read_rows(dataset)]
    assert len(load_detection_dataset("me/shapes")["train"]) == 3


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_uploads_only_checkpoint_files_with_hub_sam(hub, tmp_path):
    directory, sam = save_tiny_checkpoint(tmp_path / "run"), tmp_path / "run-sam"
    backbone = json.loads((directory / "config.json").read_text())["backbone_config"]
    edit_json(
        directory / "config.json",
        backbone_name=str(tmp_path / "dino"),
        backbone_config=backbone | {"_name_or_path": str(tmp_path / "dino")},
    )
    write_file(directory / "training.json", json.dumps({"data": [str(tmp_path / "photos")], "seed": 3}))
    write_file(directory / "training_images.txt", "0123456789abcdef\n")
    write_file(directory / "training_signatures.txt", "0123456789abcdef\n")
    saved = {path.name for path in directory.iterdir()}
    unrelated_files = (
        "checkpoint-5/model.safetensors",
        ".env",
        "wandb_key.json",
        "run.py",
        "old.safetensors",
    )
    for name in (*unrelated_files, "LICENSE_KEY.json", "training_args.bin"):
        write_file(directory / name, "stays here")
    before = read_files(directory)
    expected = pipeline("object-detection", str(directory))(create_noise_image(60, 40), threshold=0)

    with pytest.raises(InputError, match=r"needs the SAM at .*--sam-model"):
        publish(directory, "me/detector")
    assert not hub.repos
    hub.repos["model", "me/sam"] = MockRepository(
        files={path.name: data for path, data in read_files(sam).items()}
    )
    shutil.rmtree(sam)
    publish(directory, "me/detector", private=False, sam_model="me/sam")

    repo = hub.repos["model", "me/detector"]
    assert not repo.private
    assert set(repo.files) == saved | {".gitattributes", "README.md"}
    assert not [name for name, data in repo.files.items() if str(tmp_path).encode() in data]
    assert read_files(directory) == before
    assert (
        pipeline("object-detection", "me/detector")(create_noise_image(60, 40), threshold=0) == expected != []
    )


def test_omits_unused_local_sam(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "stored" / "checkpoint-2", tmp_path / "run")
    edit_json(
        directory / "preprocessor_config.json", use_sam=False, sam={"model": "C:\\sam.pth", "nms_iou": 0.6}
    )

    assert json.loads(collect_upload_contents(directory).rewritten["preprocessor_config.json"])["sam"] == {
        "nms_iou": 0.6
    }


def test_omits_paths_gps_and_unlisted_shards(hub, dataset, tmp_path):
    shard = dataset / "data" / "train-00000.parquet"
    table = pq.read_table(shard)
    rows, exif, buffer = table.to_pylist(), Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Artist] = "Ann Smith"
    Image.new("RGB", (64, 64), "red").save(buffer, "JPEG", exif=exif)
    for row, name in zip(rows, ("/home/ann/a.jpg", "home/ann/set/b.jpg", "cam2/c.jpg"), strict=True):
        row.update(image={"bytes": buffer.getvalue(), "path": name}, file_name=name)
    pq.write_table(pa.Table.from_pylist(rows, table.schema), shard)
    shutil.copy(shard, dataset / "data" / "old.parquet")
    write_file(dataset / "README.md", (dataset / "README.md").read_text() + f"From {tmp_path}/photos only")
    before = read_files(dataset)

    publish(dataset, "me/shapes")

    files = hub.repos["dataset", "me/shapes"].files
    assert set(files) == {".gitattributes", "README.md", "data/train-00000.parquet"}
    assert files["README.md"].endswith(b"From local-path only")
    sent = pq.read_table(io.BytesIO(files["data/train-00000.parquet"])).to_pylist()
    assert [row["file_name"] for row in sent] == ["a.jpg", "b.jpg", "cam2/c.jpg"]
    assert [row["objects"] for row in sent] == [row["objects"] for row in rows]
    assert "Ann Smith" not in repr(sent)
    assert "/ann/" not in repr(sent)
    assert read_files(dataset) == before


@pytest.mark.parametrize(
    ("header", "message"), [("license: mine", 'rejects the metadata.*"license"'), ("a: [", "valid YAML")]
)
def test_validates_card_before_creating_repository(hub, dataset, header, message):
    write_file(dataset / "README.md", f"---\n{header}\n---\n")

    with pytest.raises(InputError, match=message):
        publish(dataset, "me/shapes")
    assert not hub.repos


@pytest.mark.parametrize("step", ["validate-yaml", "repos/create", "commit"])
@pytest.mark.parametrize(
    ("status", "message"),
    [(503, "is unavailable"), (429, "Wait a few minutes"), (None, "connection to the Hub")],
)
def test_reports_outage_and_allows_retry(hub, dataset, monkeypatch, step, status, message):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.outages[step] = status
    with pytest.raises(InputError, match=message) as failure:
        publish(dataset, "me/shapes")
    assert "token" not in str(failure.value)

    hub.outages.clear()
    publish(dataset, "me/shapes")
    assert "data/train-00000.parquet" in hub.repos["dataset", "me/shapes"].files


def test_rejects_dataset_with_missing_shard(dataset):
    (dataset / "data" / "train-00000.parquet").rename(dataset / "data" / "old.parquet")
    with pytest.raises(InputError, match=r"has no data/train-00000\.parquet"):
        collect_upload_contents(dataset)


def test_rejects_private_upload_to_public_repository(hub, dataset):
    repo = hub.repos["dataset", "me/shapes"] = MockRepository(private=False)

    with pytest.raises(InputError, match="already exists and is public"):
        publish(dataset, "me/shapes", overwrite=True)
    assert list(repo.files) == [".gitattributes"]


def test_replaces_files_and_stale_shards_only_with_overwrite(hub, dataset):
    old = {"README.md": b"old", "data/train-00007.parquet": b"old", "notes.txt": b"old"}
    repo = hub.repos["dataset", "me/shapes"] = MockRepository(private=True, files=dict(old))

    with pytest.raises(InputError, match="--overwrite"):
        publish(dataset, "me/shapes")
    assert repo.files == old
    publish(dataset, "me/shapes", overwrite=True)
    assert set(repo.files) == {"README.md", "data/train-00000.parquet", "notes.txt"}
    assert repo.files["README.md"] == (dataset / "README.md").read_bytes()


@pytest.mark.parametrize("completed_commits", [0, 1, 2])
def test_commits_card_after_shards(hub, dataset, monkeypatch, completed_commits):
    old = {"README.md": b"old", "data/train-00007.parquet": b"old"}
    repo = hub.repos["dataset", "me/shapes"] = MockRepository(private=True, files=dict(old))
    create_commit, commits = upload.HfApi.create_commit, []

    def commit_or_fail(*args, **kwargs):
        if len(commits) == completed_commits:
            raise ConnectionError("reset")
        commits.append(create_commit(*args, **kwargs))

    with monkeypatch.context() as patch:
        patch.setattr(upload, "_MAX_OPERATIONS_PER_COMMIT", 1)
        patch.setattr(upload.HfApi, "create_commit", commit_or_fail)
        with pytest.raises(InputError, match="connection to the Hub failed"):
            publish(dataset, "me/shapes", overwrite=True)

    listed_shard = (
        "data/train-00007.parquet" if repo.files["README.md"] == b"old" else "data/train-00000.parquet"
    )
    assert listed_shard in repo.files
    publish(dataset, "me/shapes", overwrite=True)
    assert set(repo.files) == {"README.md", "data/train-00000.parquet"}


def test_creates_no_repository_for_invalid_input(hub, dataset, cli, tmp_path, monkeypatch):
    assert cli("publish", dataset, "me/x", "--dry-run").stdout == "README.md\ndata/train-00000.parquet\n"
    with pytest.raises(InputError, match="neither a checkpoint"):
        publish(tmp_path, "me/x")
    write_file(tmp_path / "config.json", "{}")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match=r"has no preprocessor_config\.json"):
        publish(tmp_path, "me/x")
    with pytest.raises(InputError, match="not a repository name"):
        publish(dataset, "me/my shapes")
    with pytest.raises(InputError, match="refused 'you/x'"):
        publish(dataset, "you/x")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="hf auth login"):
        publish(dataset, "me/x")
    assert not hub.repos


def test_uploads_nano_checkpoint_without_html_report(hub, tmp_path):
    directory = save_tiny_nano(tmp_path / "nano")
    write_file(directory / "training_images.txt", "0123456789abcdef\n")
    write_file(directory / "training_signatures.txt", "fedcba9876543210\n")
    expected_files = {path.name for path in directory.iterdir()} | {".gitattributes", "README.md"}
    write_file(directory / "report.html", "<img src='data:image/jpeg;base64,'>")
    image = create_noise_image(60, 40)
    expected = pipeline("object-detection", str(directory))(image, threshold=0)

    publish(directory, "me/nano")

    assert set(hub.repos["model", "me/nano"].files) == expected_files
    assert pipeline("object-detection", "me/nano")(image, threshold=0) == expected != []
