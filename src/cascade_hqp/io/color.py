"""Conversion to sRGB: ICC profiles, and tone mapping of HLG and PQ."""

import io
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageFilter

# Code points of ITU-T H.273, which FFmpeg and HEIF share.
PQ_TRANSFER, HLG_TRANSFER = 16, 18
_BT709_PRIMARIES = 1

_MODES_BY_COLOR_SPACE = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408.
_PEAK_NITS = 1000
_KNEE = 0.5  # Light below this fraction of reference white is not compressed.
_LUT_SIZE = 52  # One node every 5 code values.


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Apply the 8-bit `image`'s color metadata. Return `image` itself if that is absent, invalid or sRGB."""
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        nclx = image.info.get("nclx_profile") or {}
        return tone_map_hdr(image, nclx.get("transfer_characteristics"), nclx.get("color_primaries"))
    transform = _build_srgb_transform(profile)
    # `Image.convert` keeps the profile of the mode that it converts from.
    if transform is None or not _is_compatible_mode(image.mode, transform.input_mode):
        return image
    return _copy_alpha(image, transform.apply(image.convert(transform.input_mode)))


def tone_map_hdr(image: Image.Image, transfer: int | None, primaries: int | None) -> Image.Image:
    """Map an HLG or PQ signal to sRGB. Return `image` itself for any other `transfer`."""
    if transfer not in (PQ_TRANSFER, HLG_TRANSFER):
        return image
    lut = _build_tone_mapping_lut(transfer, is_bt2020=primaries != _BT709_PRIMARIES)
    return _copy_alpha(image, image.convert("RGB").filter(lut))


def _is_compatible_mode(image_mode: str, profile_mode: str) -> bool:
    if profile_mode == "RGB":
        return image_mode not in ("CMYK", "LAB")
    return image_mode.removesuffix("A") == profile_mode


def _copy_alpha(source: Image.Image, converted: Image.Image) -> Image.Image:
    """Give `converted` the transparency of `source`, and no metadata that could be applied a second time."""
    if source.has_transparency_data:
        converted.putalpha(source.convert("RGBA").getchannel("A"))
    converted.info = {}
    return converted


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None for an invalid profile, which viewers ignore, and for one that is sRGB within rounding."""
    mode = _MODES_BY_COLOR_SPACE.get(profile[16:20])
    if mode is None:
        return None
    try:
        # NOCACHE removes littleCMS's only mutable state, so loader threads can share the transform.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    grid = np.mgrid[0:256:17, 0:256:17, 0:256:17].reshape(3, 64, 64).T.astype(np.uint8)
    probe = Image.fromarray(grid).convert(mode)
    error = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(error).max() > 1 else None


@cache
def _build_tone_mapping_lut(transfer: int, *, is_bt2020: bool) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _LUT_SIZE)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1).reshape(-1, 3)
    nits = _decode_pq(signal) if transfer == PQ_TRANSFER else _decode_hlg(signal)
    light = nits / _REFERENCE_WHITE_NITS
    if is_bt2020:
        light = (light @ _BT2020_TO_BT709.T).clip(min=0)
    light = _compress_highlights(light)
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_LUT_SIZE, srgb.astype(np.float32).ravel())


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Return display light in nits, by the PQ EOTF of ITU-R BT.2100."""
    power = signal ** (1 / 78.84375)
    return 10_000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """Return display light in nits, by the HLG EOTF of ITU-R BT.2100 with a system gamma of 1.2."""
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, highlights)
    return _PEAK_NITS * (scene_light @ _BT2020_LUMA)[:, None] ** 0.2 * scene_light


def _compress_highlights(light: np.ndarray) -> np.ndarray:
    """Map `_KNEE`..`_PEAK_NITS` to `_KNEE`..1 by an extended Reinhard curve on each channel."""
    excess = (light - _KNEE).clip(min=0) / (1 - _KNEE)
    peak_excess = (_PEAK_NITS / _REFERENCE_WHITE_NITS - _KNEE) / (1 - _KNEE)
    compressed = (excess * (1 + excess / peak_excess**2) / (1 + excess)).clip(max=1)
    return light.clip(max=_KNEE) + (1 - _KNEE) * compressed
