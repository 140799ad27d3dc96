import json
import os
import shutil
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import ops

from cascade_hqp import InputError, Proposals, ProposalSettings, SamProposer
from cascade_hqp.io import caches
from cascade_hqp.proposals import candidates
from cascade_hqp.proposals import proposer as proposing
from cascade_hqp.proposals.sam import identity
from cascade_hqp.proposals.sam import model as sam
from cascade_hqp.proposals.sam.masks import compute_stability, masks_to_boxes
from cascade_hqp.proposals.settings import Scale
from tests.support.tiny import create_noise_image, create_tiny_proposal_settings, create_tiny_sam


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return create_tiny_proposal_settings(tmp_path_factory.mktemp("sam"))


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CASCADE_HQP_CACHE", str(tmp_path / "cache"))


def create_retrained_sam():
    model = create_tiny_sam()
    model.mask_decoder.iou_token.weight.data += 0.3
    return model


def test_one_pixel_mask_has_one_pixel_box():
    logits = torch.full((6, 8), -3.0)
    logits[2, 5] = 3
    assert masks_to_boxes(logits).tolist() == [5, 2, 6, 3]


def test_box_edge_is_at_zero_crossing():
    # From -1 at x = 0.5 to 3 at x = 1.5, zero is a quarter of the way. From 3 to -3, it is half.
    assert masks_to_boxes(torch.tensor([[-1.0, 3, 3, -3]])).tolist() == [0.75, 0, 3, 1]


@given(st.integers(0, 10_000))
def test_binary_mask_boxes_equal_torchvision(seed):
    masks = torch.rand(3, 7, 9, generator=torch.Generator().manual_seed(seed)) > 0.95
    boxes, is_nonempty = masks_to_boxes(masks.float() - 0.5), masks.flatten(1).any(1)
    assert torch.equal(
        boxes[is_nonempty], ops.masks_to_boxes(masks[is_nonempty]) + torch.tensor([0, 0, 1, 1])
    )
    assert not ops.box_area(boxes[~is_nonempty]).any()


def test_stability_is_ratio_of_thresholded_areas():
    assert compute_stability(torch.tensor([[2.0, 0.5, -0.5], [-2, 3, -4]])) == 0.5


def test_chunk_size_does_not_change_boxes(settings, monkeypatch):
    proposer, proposals = (
        SamProposer(replace(settings, scales=(Scale(64, 100),), nms_iou=1.0), cache=False),
        [],
    )
    for chunk in (64, 100):
        monkeypatch.setattr(candidates, "_CPU_CHUNKS", (chunk, 16 * chunk))
        proposals += proposer(create_noise_image(64, 64))
    assert len(proposals[0]) > 3
    torch.testing.assert_close(vars(proposals[0]), vars(proposals[1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("finished_score", "skips"), [(None, False), (0.7, True), (0.9, False)])
def test_points_inside_finished_mask_are_skipped(settings, monkeypatch, finished_score, skips):
    # The whole image and its left half score 0.8, and one pixel 0.1.
    logits, prompted = torch.full((3, 16, 16), -9.0), []
    logits[0], logits[1, :, :8], logits[2, 0, 0] = 9, 9, 9

    def generate_masks(_, points, *__):
        prompted.append(points)
        yield (
            torch.tensor([0.8, 0.8, 0.1]).expand(1, len(points), 3),
            logits.expand(1, len(points), 3, 16, 16),
        )

    monkeypatch.setattr(candidates, "_generate_masks", generate_masks)
    SamProposer(replace(settings, scales=(Scale(64, 100),), finished_score=finished_score))(
        create_noise_image(64, 64)
    )

    points = candidates.generate_spread_points(64, 64, 100)
    expected = points[(torch.arange(100) < 16) | (points[:, 0] >= 32)] if skips else points
    assert torch.equal(torch.cat(prompted), expected)


@pytest.mark.parametrize("size", [(1, 1), (8, 800), (90, 60)])
@pytest.mark.parametrize("tiles", [1, 2])
def test_boxes_are_sorted_distinct_and_inside_image(settings, size, tiles):
    settings = replace(settings, scales=(Scale(64, 16), Scale(64, 9, tiles)), max_proposals=7)
    for proposals in SamProposer(settings, cache=False)(
        [create_noise_image(*size), Image.new("L", size, 128)]
    ):
        assert len(proposals) <= 7
        assert torch.equal(proposals.scores, proposals.scores.sort(descending=True).values)
        assert ((proposals.boxes_xyxy >= 0) & (proposals.boxes_xyxy <= torch.tensor(size * 2))).all()
        assert (ops.box_iou(proposals.boxes_xyxy, proposals.boxes_xyxy).triu(1) <= 0.85 + 1e-5).all()


def test_ranked_method_halves_similar_and_drops_duplicate_boxes():
    # Against the first: IoU 0.9, 0.75 and 0. The second and third overlap by 0.83.
    boxes = torch.tensor([[0.0, 0, 100, 10], [0, 0, 90, 10], [0, 0, 75, 10], [0, 20, 10, 30]])
    all_candidates = Proposals(boxes, torch.tensor([1.0, 0.9, 0.8, 0.5]))
    ranked = candidates.deduplicate_proposals(all_candidates, ProposalSettings())
    assert torch.equal(ranked.boxes_xyxy, boxes[[0, 3, 2]])
    assert ranked.scores.tolist() == pytest.approx([1, 0.5, 0.4])
    assert torch.equal(
        candidates.deduplicate_proposals(all_candidates, ProposalSettings(method="reference")).boxes_xyxy,
        boxes[[0, 3]],
    )


def test_tile_drops_boxes_at_inner_edges(settings, monkeypatch):
    # In every tile, one box at the top right corner. The tiles are 100 x 50, and start at x = 0, 80 and y = 0, 40.
    corner = Proposals(torch.tensor([[0.1, 0.0, 1.0, 0.9]]), torch.ones(1))
    monkeypatch.setattr(proposing, "generate_ranked_candidates", lambda images, *_: [corner] * len(images))
    (proposals,) = SamProposer(replace(settings, scales=(Scale(64, 1, tiles=2),)))(
        create_noise_image(180, 90)
    )
    assert proposals.boxes_xyxy.tolist() == [[90, 0, 180, 45]]


def test_exif_rotation_is_applied(settings, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    create_noise_image(90, 60).save(tmp_path / "rotated.jpg", exif=exif)
    upright = Image.open(tmp_path / "rotated.jpg").transpose(Image.Transpose.ROTATE_270)
    upright.info.clear()
    first, second = SamProposer(settings, cache=False)([tmp_path / "rotated.jpg", upright])
    torch.testing.assert_close(vars(first), vars(second))


def test_cache_key_covers_pixels_weights_and_settings(settings, tmp_path):
    image = create_noise_image(80, 60)
    other_pixel = image.copy()
    other_pixel.putpixel((0, 0), (1, 2, 3))
    shutil.copytree(settings.model, tmp_path / "copy")
    create_retrained_sam().save_pretrained(tmp_path / "retrained")

    def propose_and_count_entries(image, **changes):
        SamProposer(replace(settings, **changes))(image)
        return caches.get_cache_usage("proposals")[0]

    assert [
        propose_and_count_entries(image),
        propose_and_count_entries(image),
        propose_and_count_entries(image, model=str(tmp_path / "copy")),
    ] == [1] * 3
    assert propose_and_count_entries(other_pixel) == 2
    assert propose_and_count_entries(image, nms_iou=0.5) == 3
    assert propose_and_count_entries(image, model=str(tmp_path / "retrained")) == 4


def test_overwritten_weights_invalidate_cache(settings, tmp_path):
    image = create_noise_image(80, 60)
    weights = shutil.copytree(settings.model, tmp_path / "sam") / "model.safetensors"
    create_retrained_sam().save_pretrained(tmp_path / "retrained")
    proposer, before = SamProposer(replace(settings, model=str(weights.parent))), weights.stat()
    (old,) = proposer(image)

    weights.write_bytes((tmp_path / "retrained" / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    (expected,) = SamProposer(replace(settings, model=str(tmp_path / "retrained")), cache=False)(image)
    assert proposer(image)[0].scores.tolist() == expected.scores.tolist() != old.scores.tolist()


def test_hub_name_resolves_to_current_commit(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, image, scores = tmp_path / "hub" / "models--someone--sam", create_noise_image(80, 60), []
    (repository / "refs").mkdir(parents=True)
    for commit, model in (("a" * 40, create_tiny_sam()), ("b" * 40, create_retrained_sam())):
        snapshot = repository / "snapshots" / commit
        model.save_pretrained(snapshot)
        (repository / "refs" / "main").write_text(commit)
        identity._resolve_hub_commit.cache_clear()  # As in a new process.
        for name, cache in (("someone/sam", True), (str(snapshot), False)):
            scores.append(SamProposer(replace(settings, model=name), cache=cache)(image)[0].scores.tolist())
    assert scores[0] == scores[1] != scores[2] == scores[3]


def test_cache_hit_skips_sam_and_corrupt_entry_is_recomputed(settings, tmp_path, monkeypatch):
    proposer, image = SamProposer(settings), create_noise_image(80, 60)
    identity._get_cached_digest.cache_clear()
    (first,) = proposer(image)
    identity._get_cached_digest.cache_clear()  # As in a new process.
    with monkeypatch.context() as patch:
        patch.setattr(proposing, "get_shared_sam", None)
        patch.setattr(identity, "compute_content_digest", None)
        torch.testing.assert_close(vars(proposer(image)[0]), vars(first))
    (entry,) = tmp_path.rglob("*.safetensors")
    entry.write_bytes(entry.read_bytes()[:20])
    torch.testing.assert_close(vars(proposer(image)[0]), vars(first))


def test_cache_hits_are_not_timed(settings, monkeypatch):
    images = [create_noise_image(40, 30, seed) for seed in range(2)]
    proposer = SamProposer(settings)
    second_proposer = SamProposer(settings)
    monkeypatch.setattr(proposing, "time", SimpleNamespace(perf_counter=iter([10, 16]).__next__))
    for call in (proposer, proposer, second_proposer):
        call(images)
    assert (proposer.seconds_per_image, second_proposer.seconds_per_image) == (3, None)


def test_refinement_reuses_embedding_and_requires_high_iou(settings, monkeypatch):
    proposer, image = SamProposer(settings, cache=False), create_noise_image(128, 128, seed=5)
    proposer(image)
    monkeypatch.setattr(sam, "encode_pixels", None)
    square = torch.full((16, 16), -1.0)
    square[4:12, 4:12] = 1  # Pixels 32 to 96.
    monkeypatch.setattr(
        sam.MaskDecoder, "compute_mask_logits", lambda _, x: square.expand(len(x.classifiers), 4, -1, -1)
    )
    refined = proposer.refine_boxes(image, torch.tensor([[30.0, 33, 95, 98], [0, 0, 60, 60]]))
    assert refined.tolist() == [[32, 32, 96, 96], [0, 0, 60, 60]]


def test_settings_round_trip_through_json():
    settings = ProposalSettings(scales=(Scale(side=512, points=600), Scale(384, 9, 3)), min_stability=0.5)
    assert ProposalSettings.from_dict(json.loads(json.dumps(asdict(settings)))) == settings


def test_rejects_invalid_settings(settings):
    for name, value in {
        "scales": (),
        "max_proposals": 0,
        "nms_iou": 70,
        "method": "best",
        "nms": 0.5,
    }.items():
        with pytest.raises(InputError, match=name):
            SamProposer.from_preset("fast", **{name: value})
    with pytest.raises(InputError, match="fast, thorough, paper"):
        SamProposer.from_preset("quick")
    with pytest.raises(InputError, match="at most 64 pixels"):
        SamProposer(replace(settings, scales=(Scale(128, 4),)))(create_noise_image(9, 9))
