import torch

import cascade_hqp as hqp
from cascade_hqp.data.classes import reindex_classes
from scripts.tools import train_base, train_nano_base
from tests.support.nano import create_tiny_nano
from tests.support.tiny import BASE, create_rectangle_dataset, save_tiny_checkpoint

IMAGES = create_rectangle_dataset([2, 3, 2, 3])


def test_the_base_is_trained_and_saved_with_one_class(tmp_path, monkeypatch):
    start = hqp.Detector.from_pretrained(
        save_tiny_checkpoint(tmp_path / "tiny", **BASE | {"hidden_size": 32, "ffn_size": 32})
    )
    initial_weights = start.model.model.box_head.state_dict()
    initial_weights = {name: values.clone() for name, values in initial_weights.items()}
    images = hqp.add_proposals(IMAGES, start.image_processor.proposer)
    monkeypatch.setattr(train_base, "IMAGE_SIZE", 56)
    monkeypatch.setattr(train_base, "load_training_splits", lambda _: images)
    monkeypatch.setattr(hqp, "create_detector", lambda *_, **__: (start.model, start.image_processor))

    train_base.main(["data", "--out", "out", "--views", "8", "--steps", "3"])

    trained = hqp.Detector.from_pretrained("out/model")
    assert trained.class_names == ["object"]
    weights = trained.model.model.box_head.state_dict()
    assert not any(torch.equal(weights[name], values) for name, values in initial_weights.items())


def test_a_mosaic_supervises_only_the_classes_of_its_dataset():
    datasets = [reindex_classes(IMAGES, [name]) for name in ("red", "blue")]

    mixture = train_nano_base.DatasetMixture(datasets, ["blue", "red"], 12)

    labels = [mixture[index]["labels"] for index in range(12)]
    assert {tuple(x["class_mask"].tolist()) for x in labels} == {(0, 1), (1, 0)}
    assert all(x["class_mask"][x["class_labels"][x["class_labels"] >= 0]].all() for x in labels)


def test_the_nano_base_is_saved_with_one_class(monkeypatch):
    hqp.save_detection_dataset({"train": IMAGES}, "data", to="parquet")
    monkeypatch.setattr(train_nano_base, "create_model", lambda names: create_tiny_nano(names)[0])

    train_nano_base.main(["data", "--out", "out", "--steps", "1"])

    assert hqp.Detector.from_pretrained("out/model").class_names == ["object"]
