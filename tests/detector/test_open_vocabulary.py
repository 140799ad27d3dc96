from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector import Detector
from cascade_hqp.detector.loading import is_open_vocabulary
from tests.support.tiny import create_noise_image
from tests.support.tiny_checkpoints import save_tiny_owl

IMAGE = create_noise_image(60, 40)


def mock_model_outputs(monkeypatch, detector, word_probabilities):
    """Make Grounding DINO output one query for each `{word: probability}`, and return its recorded prompts."""
    tokenizer = detector._scorer.processor.tokenizer
    prompts = []

    def forward(pixel_values, input_ids):
        words = tokenizer.convert_ids_to_tokens(input_ids[0])
        prompts.append(words)
        probabilities = torch.tensor(
            [
                [query_probabilities.get(word, 0.01) for word in words]
                for query_probabilities in word_probabilities
            ]
        )
        boxes = torch.tensor([[0.2 + 0.3 * index, 0.5, 0.2, 0.5] for index in range(len(word_probabilities))])
        return SimpleNamespace(logits=probabilities.logit()[None], pred_boxes=boxes[None])

    monkeypatch.setattr(detector._scorer.model, "forward", forward)
    return prompts


def test_overlapping_phrases_get_separate_classes(dino, monkeypatch):
    detector = Detector.from_pretrained(dino, classes="hot dog,dog,pottedplant")
    word_probabilities = [{"dog": 0.9}, {"hot": 0.9, "dog": 0.7}, {"potted": 0.5, "plant": 0.7}]
    prompts = mock_model_outputs(monkeypatch, detector, word_probabilities)

    (detections,) = detector([IMAGE])

    assert " ".join(*prompts) == "[CLS] hot dog . dog . potted plant . [SEP]"
    assert detections.labels.tolist() == [1, 0, 2]
    assert detections.scores.tolist() == pytest.approx([0.9, 0.8, 0.6])
    assert detections.class_scores[1].tolist() == pytest.approx([0.8, 0.7, 0.01])
    assert detections.boxes_xyxy[0].tolist() == pytest.approx([6, 10, 18, 30])


def test_classes_compete_across_prompts(dino, monkeypatch):
    detector = Detector.from_pretrained(dino, classes=[f"thing {number}" for number in range(199)] + ["cat"])
    assert len(detector([IMAGE])[0])  # The real model takes prompts of this length.
    prompts = mock_model_outputs(monkeypatch, detector, [{"cat": 0.9, "3": 0.95}])

    (detections,) = detector([IMAGE])

    assert detections.labels.tolist() == [199]
    assert len(prompts) == 3
    assert sum(words.count(".") for words in prompts) == 200


def test_prompt_has_only_requested_classes_and_no_inner_period(dino, monkeypatch):
    detector = Detector.from_pretrained(dino, classes=["cat", "St. Bernard", "bird"])
    prompts = mock_model_outputs(monkeypatch, detector, [{"cat": 0.99, "bird": 0.6}])

    (detections,) = detector.detect_classes([IMAGE], [[2, 1]])

    assert " ".join(*prompts) == "[CLS] bird . st bernard . [SEP]"
    assert detections.labels.tolist() == [2]


@pytest.mark.parametrize("family", ["dino", "owl"])
def test_scores_are_independent_of_batch(family, request):
    model = request.getfixturevalue(family)
    detector = Detector.from_pretrained(
        model, classes=["cat", "hot dog", "potted plant", "bird"], dtype=torch.float32
    )
    others = [
        create_noise_image(60, 40, seed=1),
        create_noise_image(30, 70, seed=2),
        create_noise_image(60, 40, seed=3),
    ]

    (alone,) = detector.detect_classes([IMAGE], [[0]])
    batched = detector.detect_classes([*others, IMAGE], [[0, 1, 2], [0], [3], [0]])[-1]

    assert 0.01 < alone.scores.min() < alone.scores.max() < 0.99
    torch.testing.assert_close(vars(batched), vars(alone), atol=1e-4, rtol=0)


def test_grounding_dino_matches_transformers(dino):
    processor = hf.AutoProcessor.from_pretrained(dino)
    model = hf.AutoModelForZeroShotObjectDetection.from_pretrained(dino)
    with torch.no_grad():
        outputs = model(**processor(images=IMAGE, text="cat. hot dog.", return_tensors="pt"))
    tokens = outputs.logits[0].sigmoid()  # [CLS] cat . hot dog . [SEP]
    expected = torch.stack([tokens[:, 1], (tokens[:, 3] + tokens[:, 4]) / 2], dim=1)
    query, label = divmod(int(expected.argmax()), 2)
    boxes = processor.post_process_grounded_object_detection(outputs, threshold=0, target_sizes=[(40, 60)])

    (detections,) = Detector.from_pretrained(dino, classes=["cat", "hot dog"])([IMAGE])

    assert detections.labels[0] == label
    assert detections.scores[0] == pytest.approx(expected.max().item(), abs=2e-3)
    torch.testing.assert_close(
        detections.boxes_xyxy[0], clip_boxes(boxes[0]["boxes"][query]), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("family", ["OwlViT", "Owlv2"])
def test_owl_with_cached_text_matches_transformers(family, tmp_path):
    directory, phrases = save_tiny_owl(tmp_path, family), ["cat", "hot dog", "the bird"]
    texts = [["a cat", "a hot dog", "the bird"]]
    processor = hf.AutoProcessor.from_pretrained(directory)
    model = hf.AutoModelForZeroShotObjectDetection.from_pretrained(directory)
    with torch.no_grad():
        outputs = model(**processor(images=IMAGE, text=texts, padding=True, return_tensors="pt"))
    (plain,) = processor.post_process_grounded_object_detection(outputs, threshold=0, target_sizes=[(40, 60)])

    (detections,) = Detector.from_pretrained(directory, classes=phrases, dtype=torch.float32)([IMAGE])
    (bfloat16_detections,) = Detector.from_pretrained(directory, classes=phrases, dtype=torch.bfloat16)(
        [IMAGE]
    )

    assert len(detections) > 5
    queries = (detections.scores[:, None] - plain["scores"]).abs().argmin(dim=1)
    torch.testing.assert_close(detections.scores, plain["scores"][queries])
    torch.testing.assert_close(detections.labels, plain["labels"][queries])
    torch.testing.assert_close(detections.boxes_xyxy, clip_boxes(plain["boxes"][queries]), atol=1e-3, rtol=0)
    assert bfloat16_detections.scores[0] == pytest.approx(detections.scores[0].item(), abs=0.02)


def test_rejects_unsupported_classes_and_models(dino, owl, llama, tmp_path):
    with pytest.raises(InputError, match="cannot read '猫'"):
        Detector.from_pretrained(dino, classes=["cat", "猫"])
    with pytest.raises(InputError, match="over the model's 16 tokens"):
        Detector.from_pretrained(owl, classes=["a very long description of a cat"])
    with pytest.raises(InputError, match="is a llama model"):
        Detector.from_pretrained(llama, classes=["cat"])
    with pytest.raises(InputError, match="Name the classes"):
        Detector.from_pretrained(owl)
    with pytest.raises(InputError, match="Cannot load the model"):
        Detector.from_pretrained(str(tmp_path), classes=["cat"])


def test_classes_without_model_load_default_model(owl, monkeypatch):
    monkeypatch.setattr("cascade_hqp.detector.open_vocabulary.detector.DEFAULT_MODEL", owl)
    detector = Detector.from_pretrained(classes=["pet=cat"])

    (detections,) = detector.predict(IMAGE, threshold=0)

    assert (set(detections.names), detector.phrases, detector.score_threshold) == ({"pet"}, ["cat"], 0.2)
    assert (is_open_vocabulary(owl), is_open_vocabulary("starter")) == (True, False)


def clip_boxes(boxes):
    return boxes.clamp(torch.zeros(4), torch.tensor([60.0, 40, 60, 40]))
