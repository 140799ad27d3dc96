import numpy as np
import pytest
import torch
from datasets import load_dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.schema import class_names
from cascade_hqp.proposals.proposer import SamProposer
from cascade_hqp.synthesis.paste import effects
from cascade_hqp.synthesis.paste.cutouts import read_cutout
from cascade_hqp.synthesis.paste.dataset import paste_objects
from cascade_hqp.synthesis.paste.scenes import SceneSettings, compose_scene
from cascade_hqp.synthesis.signs import draw_road_signs
from tests.support.tiny import create_noise_image, create_tiny_sam

SMALL = SceneSettings(size=64)


def draw_disc(color, size=(80, 60)):
    image = Image.new("RGBA", size)
    ImageDraw.Draw(image).ellipse((0, 0, size[0] - 1, size[1] - 1), color)
    return image


def sample_black_background(size, rng):
    return Image.new("RGB", size)


@given(st.integers(0, 2**53))
def test_boxes_enclose_visible_pixels(seed):
    settings = SceneSettings(size=128, max_objects=3, max_rotation=180, mirror=True)
    with pytest.MonkeyPatch.context() as patch:  # Without lighting or soft edges, color identifies the class.
        patch.setattr(effects, "jitter_lighting", lambda image, *_: image)
        patch.setattr(effects, "cast_shadow", lambda *_: None)
        patch.setattr(
            effects, "randomize_edge", lambda alpha, _: alpha.point(lambda value: 255 * (value > 127))
        )
        patch.setattr(Image.Image, "filter", lambda image, _: image)
        scene = compose_scene(
            [[draw_disc("#f00")], [draw_disc("#0f0")], [draw_disc("#00f")]],
            seed,
            settings,
            sample_black_background,
        )

    for label, channel in enumerate(scene.image.split()):
        boxes = scene.boxes_xyxy[scene.labels == label]
        enclosing_box = (
            (*boxes[:, :2].amin(0).tolist(), *boxes[:, 2:].amax(0).tolist()) if len(boxes) else None
        )
        assert channel.getbbox() == enclosing_box


@given(st.integers(0, 2**53), st.tuples(st.integers(1, 90), st.integers(1, 90)), st.floats(0.01, 1))
def test_boxes_lie_inside_image_for_any_cutout_shape(seed, size, scale):
    settings = SceneSettings(size=64, min_scale=scale, max_scale=1)

    scene = compose_scene([[Image.new("RGBA", size, "red")]], seed, settings)

    low, high = scene.boxes_xyxy.chunk(2, dim=1)
    assert ((low >= 0) & (low < high) & (high <= torch.tensor(scene.image.size))).all()


def test_sizes_range_widely_and_some_scenes_are_empty():
    settings = SceneSettings(size=128)
    scenes = [
        compose_scene([[draw_disc("red", (64, 64))]], seed, settings, sample_black_background)
        for seed in range(100)
    ]

    box_sizes = [
        (scene.boxes_xyxy[:, 2:] - scene.boxes_xyxy[:, :2]) / min(scene.image.size) for scene in scenes
    ]
    low, high = torch.cat(box_sizes).amax(dim=1).quantile(torch.tensor([0.05, 0.95]))
    assert low < 0.14
    assert high > 0.75
    assert 1 <= sum(not len(scene.labels) for scene in scenes) <= 12


def test_cli_pastes_objects_on_user_backgrounds(cli, tmp_path):
    for directory in ("objects/ball", "walls"):
        (tmp_path / directory).mkdir(parents=True)
    for name in ("ball/1.png", "ball/2.png", "egg.png"):
        draw_disc("white").save(tmp_path / "objects" / name)
    Image.new("RGB", (300, 100), "#00c000").save(tmp_path / "walls/green.jpg")
    directories = [f"--objects={tmp_path / 'objects'}", f"--backgrounds={tmp_path / 'walls'}"]

    result = cli("synthesize", *directories, "--count", 8, "--size", 64, "--out", tmp_path / "out")

    assert "holds 8 images" in result.stdout
    dataset = load_dataset(str(tmp_path / "out"))["train"]
    assert class_names(dataset) == ["ball", "egg"]
    red, green, _ = np.median(np.concatenate([np.reshape(row["image"], (-1, 3)) for row in dataset]), axis=0)
    assert green > red + 80


def test_scenes_depend_on_seed_but_not_thread_count(read_rows, tmp_path, monkeypatch):
    signs = draw_road_signs()
    for name, seed, threads in [("one", 0, 1), ("four", 0, 4), ("other", 1, 1)]:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        paste_objects(signs, tmp_path / name, count=6, seed=seed, settings=SMALL)

    one, other = read_rows(tmp_path / "one"), read_rows(tmp_path / "other")
    assert one == read_rows(tmp_path / "four")
    assert not {row["image"]["bytes"] for row in one} & {row["image"]["bytes"] for row in other}


def test_segmentation_retries_when_sam_returns_background():
    mask = torch.zeros(40, 60, dtype=torch.bool)
    mask[10:30, 15:45] = mask[39, 59] = True  # Includes a small component.
    mask[20, 20] = False  # A small hole.

    def create_fake_segmenter(masks):
        return lambda image, box: torch.nn.functional.pad(next(masks), [(image.width - 60) // 2] * 4)

    cutout = read_cutout(create_noise_image(60, 40), 512, create_fake_segmenter(iter([~mask, mask])))

    assert cutout.convert("RGB").tobytes() == create_noise_image(60, 40).crop((15, 10, 45, 30)).tobytes()
    assert cutout.getchannel("A").getextrema() == (255, 255)
    with pytest.raises(InputError, match="shows no object"):
        read_cutout(create_noise_image(60, 40), 512, create_fake_segmenter(iter([~mask] * 3)))


def test_sam_segments_only_opaque_images(tmp_path, monkeypatch):
    create_tiny_sam(image_size=512).save_pretrained(tmp_path / "sam")
    segment = SamProposer.segment_box
    sizes = []

    def record_image_size(proposer, image, box):
        sizes.append(image.size)
        return segment(proposer, image, box) | True  # A random SAM's mask may be empty.

    monkeypatch.setattr(SamProposer, "segment_box", record_image_size)
    objects = {"photo": [create_noise_image(60, 40)], "disc": [draw_disc("red")]}

    summary = paste_objects(
        objects, tmp_path / "out", count=4, settings=SMALL, sam_model=str(tmp_path / "sam")
    )

    assert set(sizes) == {(92, 72)}  # The photo, padded.
    assert summary.boxes


def test_reports_unusable_images_and_runs_once_fixed(tmp_path):
    objects = tmp_path / "objects"
    objects.mkdir()

    def run_paste():
        return paste_objects(objects, tmp_path / "out", count=2, settings=SMALL)

    with pytest.raises(InputError, match="objects holds no images"):
        run_paste()
    Image.new("RGBA", (9, 9)).save(objects / "clear.png")
    with pytest.raises(InputError, match=r"clear\.png shows no object"):
        run_paste()
    draw_disc("red").save(objects / "clear.png")
    (objects / "mug").mkdir()
    with pytest.raises(InputError, match="mug holds no images"):
        run_paste()
    (objects / "mug").rmdir()
    (objects / "gone.png").symlink_to("nowhere.png")
    with pytest.raises(InputError, match=r"gone\.png: cannot read"):
        run_paste()
    (objects / "gone.png").unlink()
    assert run_paste().images == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "exactly one of"),
        (["--classes=cat", "--objects=x"], "exactly one of"),
        (["--classes=cat", "--backgrounds=x"], "--backgrounds needs --objects"),
        (["--objects=x", "--annotator=y"], "--annotator does not go with --objects"),
    ],
)
def test_rejects_inapplicable_options(arguments, message, cli, tmp_path):
    result = cli("synthesize", "--out", tmp_path, *arguments)

    assert result.exit_code == 2
    assert message in result.stderr
