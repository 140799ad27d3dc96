import pytest
import torch
from PIL import Image
from transformers import AutoModel, SwinConfig, TimmBackboneConfig

from cascade_hqp import CascadeHqpForObjectDetection, CascadeHqpImageProcessor, InputError, create_detector
from cascade_hqp.model.presets import PRESETS
from tests.support.tiny import (
    BASE,
    SIZES,
    create_noise_image,
    create_tiny_model,
    create_tiny_resnet_config,
    create_tiny_vit_config,
)

PAPER = dict(PRESETS["paper"].config) | SIZES | {"encoder_layers": 2}
BASELINE = PAPER | {
    "anchors": "learned",
    "region_content": False,
    "stable_matching": False,
    "denoising": "none",
}
TABLE_6 = [
    BASELINE,
    BASELINE | {"anchors": "proposals"},
    BASELINE | {"region_content": True},
    BASELINE | {"anchors": "proposals", "region_content": True},
    PAPER | {"denoising": "none"},
    PAPER | {"denoising": "uniform"},
    PAPER,
]
IMAGES = [create_noise_image(100, 200), create_noise_image(200, 100, seed=1)]
PROPOSALS = [
    torch.tensor([[10.0, 20, 60, 120], [0, 0, 90, 50], [5, 5, 9, 9]]),
    torch.tensor([[50.0, 10, 150, 90]]),
]
OBJECTS = [
    {"bbox": [[10, 20, 50, 100]], "category": [1]},
    {"bbox": [[60, 10, 80, 80], [0, 0, 30, 30]], "category": [0, 1]},
]
NO_OBJECTS = {"bbox": [], "category": []}


@pytest.fixture
def processor():
    return CascadeHqpImageProcessor(size={"shortest_edge": 40, "longest_edge": 88}, use_sam=False)


def find_missing_gradients(model):
    return [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and (parameter.grad is None or parameter.grad.isnan().any())
    ]


@pytest.mark.parametrize("settings", [*TABLE_6, {}, {"proposal_head": True}, BASE])
@pytest.mark.parametrize("objects", [OBJECTS, [NO_OBJECTS, NO_OBJECTS]])
def test_every_variant_has_gradients_for_all_weights(processor, settings, objects):
    model = create_tiny_model(backbone=create_tiny_resnet_config(), **settings).train()
    outputs = model(**processor(IMAGES, objects, PROPOSALS))
    outputs.loss.backward()
    assert outputs.loss.isfinite()
    assert outputs.loss.item() == pytest.approx(sum(outputs.loss_dict.values()).item())
    assert find_missing_gradients(model) == []


@pytest.mark.parametrize(
    ("backbone", "settings", "proposals"),
    [
        (create_tiny_vit_config, {}, PROPOSALS),
        (create_tiny_resnet_config, PAPER, PROPOSALS),
        (create_tiny_vit_config, {"proposal_head": True}, None),
        (create_tiny_vit_config, BASE, PROPOSALS),
    ],
)
def test_outputs_do_not_depend_on_batch(processor, backbone, settings, proposals):
    model = create_tiny_model(backbone=backbone(), **settings)
    batch_outputs = model(**processor(IMAGES, proposals=proposals))
    for index, image in enumerate(IMAGES):
        single = model(**processor(image, proposals=None if proposals is None else proposals[index]))
        is_valid_in_batch, is_valid_in_single = (
            batch_outputs.query_mask[index] == 1,
            single.query_mask[0] == 1,
        )
        for name in ("logits", "pred_boxes"):
            torch.testing.assert_close(
                batch_outputs[name][index, is_valid_in_batch],
                single[name][0, is_valid_in_single],
                atol=1e-4,
                rtol=0,
            )


def test_padding_keeps_proposal_equal_to_target(processor):
    inputs = processor(IMAGES, OBJECTS, PROPOSALS)
    assert inputs["labels"]["boxes"][0, 0].tolist() == pytest.approx([0.35, 0.35, 0.5, 0.5])
    assert torch.equal(inputs["labels"]["boxes"][0, 0], inputs["proposal_boxes"][0, 0])
    outputs = create_tiny_model(trained=False)(**inputs)
    processor.nms_threshold = 1.0
    results = processor.post_process_object_detection(outputs, 0.0, inputs["labels"]["orig_size"])
    # One box for each class; the second image's padding does not come out.
    torch.testing.assert_close(results[1]["boxes"], PROPOSALS[1].expand(2, 4))


def test_denoising_does_not_change_matched_loss(processor):
    inputs = processor(IMAGES, OBJECTS, PROPOSALS)
    losses = []
    for settings in ({"denoising": "none"}, {"denoising_box_noise": 0.1}, {"denoising_box_noise": 0.9}):
        losses.append(create_tiny_model(**settings).train()(**inputs).loss_dict)
    assert losses[1].pop("loss_denoising") != losses[2].pop("loss_denoising")
    torch.testing.assert_close(losses[0], losses[1])
    torch.testing.assert_close(losses[0], losses[2])
    # Untrained layers all predict the same, so three of them cost three times one.
    one_layer_loss, three_layer_loss = (
        create_tiny_model(
            trained=False,
            denoising="none",
            practice_anchors=0,
            learned_maps=False,
            decoder_layers=layer_count,
        )
        .train()(**inputs)
        .loss
        for layer_count in (1, 3)
    )
    torch.testing.assert_close(three_layer_loss, 3 * one_layer_loss)


@pytest.mark.parametrize("size", [(1, 1), (8, 800), (50, 50)])
def test_image_without_proposals_gets_whole_image_box(processor, size):
    outputs = create_tiny_model(trained=False)(
        **processor(Image.new("L", size, 128), proposals=[torch.empty(0, 4)])
    )
    assert outputs.pred_boxes.tolist() == [[[0.5, 0.5, 1, 1]]]
    assert outputs.logits.isfinite().all()


def test_postprocessing_removes_duplicates_and_penalizes_containment(processor):
    # A box, its duplicate, a part of it, a box half in it, and the part again as another class.
    boxes = [
        [0.3, 0.3, 0.4, 0.4],
        [0.3, 0.3, 0.4, 0.38],
        [0.3, 0.3, 0.1, 0.1],
        [0.5, 0.3, 0.1, 0.1],
        [0.3, 0.3, 0.1, 0.1],
    ]
    scores = torch.tensor([[0.9, 0], [0.8, 0], [0.7, 0], [0.6, 0], [0, 0.5]])
    (result,) = processor.post_process_object_detection(
        {"logits": scores.logit()[None], "pred_boxes": torch.tensor([boxes])}, 0.1
    )
    assert result["scores"].tolist() == pytest.approx([0.9, 0.6 * (1 - 0.4 * 0.5**2), 0.5, 0.7 * (1 - 0.4)])
    assert result["labels"].tolist() == [0, 0, 1, 0]


def test_crowd_is_neither_object_nor_background(processor):
    crowded = {"bbox": [[10, 20, 50, 100], [0, 0, 90, 50]], "category": [1, 0], "iscrowd": [False, True]}
    model = create_tiny_model(**BASE | {"proposal_head": False, "join_head_proposals": False})
    # The second and third proposals lie in the crowd, so the loss is that of the first alone.
    single = model(**processor(IMAGES[0], OBJECTS[0], PROPOSALS[0][:1])).loss
    torch.testing.assert_close(model(**processor(IMAGES[0], crowded, PROPOSALS[0])).loss, single)
    assert model(**processor(IMAGES[0], OBJECTS[0], PROPOSALS[0])).loss > single


def test_coco_annotations_give_same_labels(processor):
    coco = {"image_id": 3, "annotations": [{"bbox": [10, 20, 50, 100], "category_id": 1}]}
    (labels,) = processor(IMAGES[0], coco)["labels"]
    expected = processor(IMAGES[0], OBJECTS[0])["labels"]
    for name in ("class_labels", "boxes", "area", "iscrowd", "orig_size"):
        torch.testing.assert_close(labels[name], expected[name][0])


def test_invalid_inputs_raise_input_error(processor):
    with pytest.raises(InputError, match="needs `proposal_boxes`"):
        create_tiny_model()(**processor(IMAGES))
    with pytest.raises(InputError, match="has 1 classes"):
        create_tiny_model(["one"])(**processor(IMAGES, OBJECTS, PROPOSALS))
    with pytest.raises(InputError, match="proposals for 1 images"):
        processor(IMAGES, proposals=PROPOSALS[:1])
    with pytest.raises(InputError, match="no setting denoisng"):
        create_detector(["a"], denoisng="none")
    with pytest.raises(InputError, match="cascde"):
        create_detector(["a"], denoising="cascde")


def test_activation_checkpointing_keeps_gradients(processor):
    gradients = []
    for checkpointing in (False, True):
        model = create_tiny_model(encoder_layers=1).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        model(**processor(IMAGES, OBJECTS, PROPOSALS)).loss.backward()
        gradients.append(
            {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
        )
    torch.testing.assert_close(*gradients)


def test_frozen_modules_stay_frozen_after_loading(processor, tmp_path):
    create_tiny_model().save_pretrained(tmp_path / "frozen")
    frozen = CascadeHqpForObjectDetection.from_pretrained(tmp_path / "frozen")
    assert not any(parameter.requires_grad for parameter in frozen.model.backbone.parameters())

    tuned = create_tiny_model(backbone=create_tiny_resnet_config(), freeze_backbone=False).train()
    before = {name: buffer.clone() for name, buffer in tuned.named_buffers()}
    tuned(**processor(IMAGES, OBJECTS, PROPOSALS))
    torch.testing.assert_close(dict(tuned.named_buffers()), before)
    assert all(
        parameter.requires_grad == ("convolution" in name)
        for name, parameter in tuned.model.backbone.named_parameters()
    )


@pytest.mark.parametrize(
    "backbone",
    [
        SwinConfig(embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, out_indices=[1, 2]),
        TimmBackboneConfig(backbone="test_resnet", out_indices=[3]),
    ],
)
def test_other_backbones_round_trip(processor, backbone, tmp_path):
    model, inputs = create_tiny_model(backbone=backbone), processor(IMAGES, proposals=PROPOSALS)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        CascadeHqpForObjectDetection.from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits
    )


@pytest.mark.parametrize(
    ("preset", "backbone"), [("small", create_tiny_vit_config), ("paper", create_tiny_resnet_config)]
)
def test_presets_load_pretrained_backbone(preset, backbone, tmp_path):
    pretrained = AutoModel.from_config(backbone())
    pretrained.save_pretrained(tmp_path)
    model, _ = create_detector(["a", "b", "c"], preset, backbone=tmp_path, **SIZES)
    torch.testing.assert_close(model.model.backbone.state_dict(), pretrained.state_dict())


def test_new_classes_reset_only_class_layers(processor, tmp_path):
    old = create_tiny_model(category_ids=[3, 7])
    old.save_pretrained(tmp_path)
    new = CascadeHqpForObjectDetection.from_pretrained(
        tmp_path, id2label=dict(enumerate("abc")), ignore_mismatched_sizes=True
    )
    assert new.model.class_head.classifier.bias.sigmoid().tolist() == pytest.approx([0.01] * 3)
    torch.testing.assert_close(new.model.box_head.state_dict(), old.model.box_head.state_dict())
    new.save_pretrained(tmp_path)
    assert (new.config.label2id, new.config.category_ids) == ({"a": 0, "b": 1, "c": 2}, None)
