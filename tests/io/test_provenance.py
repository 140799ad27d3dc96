from pathlib import Path

from PIL import Image

from cascade_hqp.io import provenance
from cascade_hqp.io.provenance import compute_image_digests, load_training_images, save_training_images


def test_loads_record_from_directory_and_hub(monkeypatch):
    digests = compute_image_digests(Image.new("RGB", (4, 4), color) for color in ("red", "blue", "red"))
    save_training_images(Path(), digests)
    monkeypatch.setattr(provenance, "hf_hub_download", lambda _, name: name)

    assert digests[0] == digests[2] != digests[1]
    assert load_training_images(".") == load_training_images("owner/model") == set(digests)


def test_returns_empty_set_without_record():
    assert load_training_images(".") == load_training_images("owner/model") == set()


def test_matches_stored_digest_format():
    # printf '(1, 1)\xff\0\0' | sha256sum
    assert compute_image_digests([Image.new("RGB", (1, 1), "red")]) == ["01c8ad8a7fefea45"]
