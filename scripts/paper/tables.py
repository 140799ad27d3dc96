"""The paper's tables: the figures that it reports, and the run that corresponds to each row."""

from collections.abc import Sequence
from dataclasses import replace

from scripts.paper.class_figures import COCO_CLASS_AP, VOC_OBJECT_COUNTS
from scripts.paper.schema import Column, Row, Run, Table
from scripts.paper.sources import (
    COCO2014_VAL,
    FLUX_COCO,
    FLUX_VOC,
    VOC2007_TRAIN,
    VOC2007_TRAINVAL,
    VOC2012_TRAINVAL,
    Source,
)

_PLAIN = {"stable_matching": False, "dense_fusion": False, "denoising": "none"}
_NO_REGIONS = {"region_content": False, "probe_scale": 0}  # The probe also pools features under each box.
_LEARNED_ANCHORS = {"anchors": "learned"}

FULL_MODEL = Run("cascade-hqp")
_DAB_DETR = Run("dab-detr", _PLAIN | _NO_REGIONS | _LEARNED_ANCHORS, epochs=30)
_UNIFORM = Run("uniform-denoising", {"denoising": "uniform"})
_COCO_MODEL = replace(FULL_MODEL, train=(FLUX_COCO,), epochs=24)
_VOC2007_MODEL = replace(FULL_MODEL, train=(VOC2007_TRAIN,))

MAP50 = Column("mAP50", "voc07_map50")
_AP = Column("AP", "ap")
_AP75 = Column("AP75", "ap75")
_VOC_COLUMNS = (MAP50, _AP, _AP75)
_DAB_DETR_NOTE = (
    "Our DAB-DETR is this package's model with learned anchors and without the paper's components, "
    "not its authors' code."
)

# Each detector's mAP50, AP and AP75 when trained on FluxVOC (Table 4) and on VOC 2012 (Table 5).
_DETECTOR_FIGURES = {
    "DETR": ((23.87, 9.70, 7.02), (11.88, 5.77, 5.00)),
    "DAB-DETR": ((44.85, 22.58, 19.32), (68.16, 38.46, 38.39)),
    "DN-DETR": ((45.61, 21.72, 18.23), (69.05, 43.11, 44.73)),
    "DAB-Deformable-DETR": ((45.08, 29.45, 30.21), (74.29, 53.61, 57.69)),
    "DN-Deformable-DETR": ((46.68, 30.90, 32.31), (74.80, 55.00, 59.09)),
    "DINO": ((54.55, 36.80, 38.81), (76.29, 55.97, 60.46)),
    "Stable-DINO": ((57.28, 38.27, 40.42), (79.10, 58.10, 63.91)),
    "DEIMv2-Femto": ((28.96, 16.50, 16.32), (63.09, 42.05, 45.24)),
    "DEIMv2-Nano": ((50.04, 33.36, 35.82), (78.90, 57.41, 63.04)),
    "DEIMv2-S (DINOv3)": ((60.96, 41.82, 45.83), (79.45, 58.94, 64.91)),
    "Cascade HQP-DETR": ((61.01, 40.71, 43.67), (79.40, 58.28, 64.03)),
    "+ SAM refinement": ((61.04, 40.75, 43.68), (79.41, 58.29, 64.03)),
}
# Table 1: mAP50 with cascade and with uniform denoising, by the percentage of noise.
_NOISE_FIGURES = {
    0: (61.01, 59.72),
    5: (60.79, 59.47),
    10: (59.38, 57.82),
    15: (56.22, 54.78),
    20: (52.57, 51.10),
}
# Table 8: mAP50 by the value of each setting.
_THRESHOLD_FIGURES = {0.1: 60.25, 0.2: 60.89, 0.3: 61.01, 0.5: 60.90, 0.6: 60.75, 0.7: 59.98, 0.8: 59.95}
_TEMPERATURE_FIGURES = {0.1: 61.01, 0.2: 60.96, 0.3: 60.88, 0.4: 60.78, 0.5: 60.70, 0.6: 60.67, 0.7: 60.59}


def _create_noise_rows() -> list[Row]:
    rows = []
    for percent, figures in _NOISE_FIGURES.items():
        level = f"{percent}% noise" if percent else "clean"
        for name, run, figure in zip(("Cascade", "Uniform"), (FULL_MODEL, _UNIFORM), figures, strict=True):
            rows.append(Row(f"{name} denoising, {level}", [figure], replace(run, noise_percent=percent)))
    return rows


def _create_dab_detr_row(name: str, figures: Sequence[float], *train: Source) -> Row:
    return Row(name, figures, replace(_DAB_DETR, train=train))


def _create_detector_table(title: str, train: Source, figure_index: int) -> Table:
    runs = {"DAB-DETR": _DAB_DETR, "Cascade HQP-DETR": FULL_MODEL, "+ SAM refinement": FULL_MODEL}
    rows = []
    for name, figures in _DETECTOR_FIGURES.items():
        run = replace(runs[name], train=(train,)) if name in runs else None
        measurement = "refined" if name == "+ SAM refinement" else "test"
        rows.append(Row(name, figures[figure_index], run, measurement))
    return Table(title, _VOC_COLUMNS, rows, train, notes=[_DAB_DETR_NOTE])


def _create_sweep_rows(label: str, setting: str, default: float, figures: dict[float, float]) -> list[Row]:
    rows = []
    for value, figure in figures.items():
        run = FULL_MODEL if value == default else Run(f"{setting}-{value}", {setting: value})
        rows.append(Row(f"{label} {value}", [figure], run))
    return rows


TABLES = {
    "1": Table("Table 1: robustness to noise on the training boxes", [MAP50], _create_noise_rows()),
    "2": Table(
        "Table 2: objects of each class",
        [
            Column("FluxVOC", "objects", factor=1, decimals=0),
            Column("VOC 2012", None, decimals=0),
            Column("ImaginaryNet", None, decimals=0),
        ],
        [Row(name, counts, FULL_MODEL, "object_counts", name) for name, counts in VOC_OBJECT_COUNTS.items()],
        test=None,
        notes=["The paper's FluxVOC counts sum to 42,396, although it states a total of 44,396."],
    ),
    "3": Table(
        "Table 3: DAB-DETR by training data",
        _VOC_COLUMNS,
        [
            _create_dab_detr_row("FluxVOC", (44.85, 22.58, 19.32), FLUX_VOC),
            Row("ImaginaryNet, with boxes", (35.14, 19.52, 17.84)),
            _create_dab_detr_row("FluxVOC + VOC 2012", (74.51, 45.32, 47.61), FLUX_VOC, VOC2012_TRAINVAL),
            Row("ImaginaryNet + VOC 2012", (68.14, 41.48, 42.14)),
            _create_dab_detr_row("VOC 2012", (68.16, 38.46, 38.39), VOC2012_TRAINVAL),
            _create_dab_detr_row(
                "VOC 2007 + VOC 2012", (77.80, 49.76, 52.36), VOC2007_TRAINVAL, VOC2012_TRAINVAL
            ),
            Row("ImaginaryNet, weakly supervised", (33.23, None, None)),
        ],
        notes=[_DAB_DETR_NOTE],
    ),
    "4": _create_detector_table("Table 4: detectors trained on FluxVOC", FLUX_VOC, 0),
    "5": _create_detector_table("Table 5: detectors trained on VOC 2012", VOC2012_TRAINVAL, 1),
    "6": Table(
        "Table 6: the components",
        [MAP50, _AP75],
        [
            Row("DAB-DETR", (44.85, 19.32), _DAB_DETR),
            Row("SAM proposals", (55.89, None), Run("proposals", _PLAIN | _NO_REGIONS)),
            Row("Region features", (45.86, None), Run("regions", _PLAIN | _LEARNED_ANCHORS)),
            Row("Both", (57.85, None), Run("proposals-and-regions", _PLAIN)),
            Row("+ Stable matching", (58.72, None), Run("stable-matching", {"denoising": "none"})),
            Row("+ Uniform denoising", (59.72, None), _UNIFORM),
            Row("+ Cascade denoising", (61.01, 43.67), FULL_MODEL),
            Row("+ SAM refinement", (61.04, 43.68), FULL_MODEL, "refined"),
        ],
        notes=[_DAB_DETR_NOTE, "The paper's AP75 is from its Table 4."],
    ),
    "7": Table(
        "Table 7: sources of proposals",
        [
            *(Column(f"R@{iou}", f"recall_{iou}", factor=1) for iou in (0.3, 0.5, 0.7)),
            Column("Proposals", "proposal_count", factor=1, decimals=1),
            MAP50,
        ],
        [
            Row("SAM(32)", (0.94, 0.86, 0.72, 83.5, 56.60), replace(FULL_MODEL, points_per_side=32)),
            Row("SAM(64)", (0.99, 0.95, 0.79, 181.0, 61.01), replace(FULL_MODEL, points_per_side=64)),
            Row("SAM(128)", (0.99, 0.95, 0.80, 219.8, 59.26), replace(FULL_MODEL, points_per_side=128)),
            Row("RPN", (0.99, 0.98, 0.91, 999.6, 53.16)),
            Row("EdgeBoxes", (0.96, 0.90, 0.74, 1897.0, 49.09)),
            Row("Selective Search", (0.99, 0.91, 0.68, 1537.4, 48.57)),
        ],
    ),
    "8": Table(
        "Table 8: the cascade's first threshold and its temperature",
        [MAP50],
        [
            *_create_sweep_rows("Threshold", "cascade_first_iou", 0.3, _THRESHOLD_FIGURES),
            *_create_sweep_rows("Temperature", "cascade_temperature", 0.1, _TEMPERATURE_FIGURES),
        ],
        notes=["Our last threshold stays at 0.9. The paper does not state its value in these rows."],
    ),
    "9": Table(
        "Table 9: trained on FluxCOCO, scored on COCO",
        [
            _AP,
            Column("AP50", "ap50"),
            _AP75,
            *(Column(f"AP {size}", f"ap_{size}") for size in ("small", "medium", "large")),
        ],
        [
            Row("ImaginaryNet", (None, 11.40, None, None, None, None)),
            Row("Cascade HQP-DETR", (20.43, 31.07, 22.03, 8.18, 23.75, 29.55), _COCO_MODEL),
        ],
        FLUX_COCO,
        COCO2014_VAL,
    ),
    "10": Table(
        "Table 10: AP of each COCO class",
        [_AP],
        [Row(name, [figure], _COCO_MODEL, class_name=name) for name, figure in COCO_CLASS_AP.items()],
        FLUX_COCO,
        COCO2014_VAL,
    ),
    "fig6": Table(
        "Figure 6: accuracy by epoch",
        [MAP50],
        [
            Row("DAB-DETR, first epoch", [None], _DAB_DETR, "first_epoch"),
            Row("DAB-DETR, last epoch", [44.85], _DAB_DETR, "last_epoch"),
            Row("Cascade HQP-DETR, first epoch", [41.76], FULL_MODEL, "first_epoch"),
            Row("Cascade HQP-DETR, last epoch", [61.01], FULL_MODEL, "last_epoch"),
        ],
        notes=[
            _DAB_DETR_NOTE,
            "Ours are the scores that training logs: on at most 1,000 of the test images, at most 12 times a run. "
            "With more than 12 epochs, the first score is therefore later than epoch 1.",
        ],
    ),
    "learning": Table(
        "Not in the paper: a reduced `paper` preset before and after training",
        [Column("Loss", "loss", factor=1), MAP50, _AP],
        [
            Row("Training images, before", [None] * 3, _VOC2007_MODEL, "train_before"),
            Row("Training images, after", [None] * 3, _VOC2007_MODEL, "train_after"),
            Row("Unseen images, before", [None] * 3, _VOC2007_MODEL, "test_before"),
            Row("Unseen images, after", [None] * 3, _VOC2007_MODEL, "test_after"),
        ],
        VOC2007_TRAIN,
    ),
}
