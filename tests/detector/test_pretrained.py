import json
import runpy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForObjectDetection

import cascade_hqp as hqp
from cascade_hqp.detector import pretrained
from scripts.tools.pack_checkpoint import pack_checkpoint
from tests.support.tiny import save_tiny_checkpoint


def test_a_packed_checkpoint_is_assembled_with_its_backbone(tmp_path, monkeypatch):
    checkpoint = save_tiny_checkpoint(tmp_path / "tiny", backbone_name=str(tmp_path / "backbone"))
    original = hqp.CascadeHqpForObjectDetection.from_pretrained(checkpoint)
    original.model.backbone.save_pretrained(tmp_path / "backbone")
    pack_checkpoint(checkpoint, tmp_path / "starter")
    monkeypatch.setattr(pretrained, "PACKED_DIRECTORY", tmp_path)
    assembled = hqp.CascadeHqpForObjectDetection.from_pretrained(hqp.starter_checkpoint())
    torch.testing.assert_close(assembled.state_dict(), original.state_dict(), atol=1e-3, rtol=1e-3)


def test_a_fine_tuned_backbone_is_packed_as_its_change(tmp_path):
    checkpoint = save_tiny_checkpoint(tmp_path / "tiny", backbone_name=str(tmp_path / "backbone"))
    model = hqp.CascadeHqpForObjectDetection.from_pretrained(checkpoint)
    model.model.backbone.save_pretrained(tmp_path / "backbone")
    for weight in model.model.backbone.encoder.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "tuned")

    pack_checkpoint(tmp_path / "tuned", tmp_path / "packed")
    pretrained.unpack_checkpoint(tmp_path / "packed", tmp_path / "unpacked")

    unpacked = hqp.CascadeHqpForObjectDetection.from_pretrained(tmp_path / "unpacked")
    torch.testing.assert_close(unpacked.state_dict(), model.state_dict(), atol=0.01, rtol=1e-3)


@pytest.mark.parametrize(("name", "classes"), [("base", 1), ("starter", 20)])
def test_the_shipped_checkpoints_have_every_layer_of_their_configs(name, classes):
    with torch.device("meta"):
        model = hqp.CascadeHqpForObjectDetection(
            hqp.CascadeHqpConfig.from_pretrained(pretrained.PACKED_DIRECTORY / name)
        )
    expected = {key: x.shape for key, x in model.state_dict().items() if ".backbone." not in key}
    shipped = load_file(pretrained.PACKED_DIRECTORY / name / "layers.safetensors")
    assert {key: x.shape for key, x in shipped.items()} == expected
    assert model.config.num_labels == classes


def test_the_nano_base_loads_whole_in_float32():
    model, report = AutoModelForObjectDetection.from_pretrained(
        hqp.nano_base_checkpoint(), output_loading_info=True
    )

    assert not report["missing_keys"]
    assert (model.dtype, model.config.id2label) == (torch.float32, {0: "object"})
    assert sum(file.stat().st_size for file in hqp.nano_base_checkpoint().iterdir()) < 10**7


def test_nano_base_module_exports_the_classes_of_its_auto_map():
    directory = hqp.nano_base_checkpoint()
    exported = runpy.run_path(str(directory / "modeling_cascade_hqp.py"))

    for reference in json.loads((directory / "config.json").read_text())["auto_map"].values():
        class_name = reference.removeprefix("modeling_cascade_hqp.")
        assert exported[class_name] is getattr(hqp, class_name)
