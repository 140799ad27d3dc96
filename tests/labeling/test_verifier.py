import torch
from transformers import AutoImageProcessor, AutoTokenizer, SiglipModel

from cascade_hqp.io.images import LoadedImage
from cascade_hqp.labeling import verifier
from tests.support.tiny import create_noise_image


def test_logits_equal_siglip_on_crops_with_context(siglip, monkeypatch):
    monkeypatch.setattr(verifier, "get_fastest_dtype", lambda _: torch.float32)
    image = create_noise_image(100, 80)
    # The loaded image is half the original's size, where the second box is thin and at the border.
    boxes = torch.tensor([[40.0, 40, 120, 120], [0, 0, 4, 80]])
    windows = [(17, 17, 63, 63), (0, 0, 1 + 13.8, 43)]

    logits = verifier.ClassVerifier(siglip, ["Cat", "hot dog"], torch.device("cpu"))(
        LoadedImage(image, 200, 160), boxes
    )

    texts = ["a photo of a cat.", "a photo of a hot dog."]
    tokens = AutoTokenizer.from_pretrained(siglip)(
        texts, padding="max_length", max_length=12, return_tensors="pt"
    )
    crops = [image.resize((16, 16), box=window) for window in windows]
    pixels = AutoImageProcessor.from_pretrained(siglip)(crops, return_tensors="pt")
    expected = SiglipModel.from_pretrained(siglip)(tokens["input_ids"], **pixels).logits_per_image
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
