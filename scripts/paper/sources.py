"""The paper's datasets: their default paths, their sizes, and how to get them."""

from dataclasses import dataclass, replace
from pathlib import Path

_RECIPE_DIRECTORY = Path(__file__).parents[2] / "hub_datasets"
_VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC"
_COCO_URL = "http://images.cocodataset.org"


@dataclass(frozen=True)
class Source:
    """Some splits of a dataset.

    Attributes:
        location: What `load_detection_dataset` takes. With a `recipe`, it is relative to the output directory.
        image_count: The size of these splits in the paper's dataset, for estimates.
        splits: The splits to concatenate. None selects the test split, or else the validation split.
        recipe: The recipe that generates the dataset.
        instructions: How to get the dataset.
        download_gb: The size of its archives.
    """

    name: str
    location: str
    image_count: int
    splits: tuple[str, ...] | None = ("train",)
    recipe: Path | None = None
    instructions: str = ""
    download_gb: float = 0.0


FLUX_VOC = Source("FluxVOC (rebuilt)", "flux-voc", 10_000, recipe=_RECIPE_DIRECTORY / "flux_voc/recipe.yaml")
FLUX_COCO = Source(
    "FluxCOCO (rebuilt)", "flux-coco", 80_000, recipe=_RECIPE_DIRECTORY / "flux_coco/recipe.yaml"
)
VOC2007_TRAIN = Source(
    "VOC 2007",
    "VOCdevkit/VOC2007",
    2_501,
    instructions=(
        f"Extract {_VOC_URL}/voc2007/VOCtrainval_06-Nov-2007.tar and {_VOC_URL}/voc2007/VOCtest_06-Nov-2007.tar "
        "in the working directory, or set --voc2007."
    ),
    download_gb=0.9,
)
VOC2007_TRAINVAL = replace(VOC2007_TRAIN, image_count=5_011, splits=("train", "validation"))
VOC2007_TEST = replace(VOC2007_TRAIN, image_count=4_952, splits=None)
VOC2012_TRAINVAL = Source(
    "VOC 2012",
    "VOCdevkit/VOC2012",
    11_540,
    splits=("train", "validation"),
    instructions=(
        f"Extract {_VOC_URL}/voc2012/VOCtrainval_11-May-2012.tar in the working directory, or set --voc2012."
    ),
    download_gb=2.0,
)
COCO2014_VAL = Source(
    "COCO 2014",
    "coco/annotations/instances_val2014.json",
    40_504,
    splits=None,
    instructions=(
        f"Extract {_COCO_URL}/zips/val2014.zip and {_COCO_URL}/annotations/annotations_trainval2014.zip "
        "in coco/, or set --test."
    ),
    download_gb=6.9,
)
