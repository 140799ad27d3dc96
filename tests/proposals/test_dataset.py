"""The `proposals` column, and `cascade-hqp propose`."""

from dataclasses import replace
from pathlib import Path

import pytest
from datasets import concatenate_datasets

import cascade_hqp as hqp
from cascade_hqp.io import caches
from cascade_hqp.io.images import load_reduced_images
from cascade_hqp.proposals import column
from cascade_hqp.proposals.dataset import ProposalCoverage, measure_coverage, remove_proposals
from cascade_hqp.proposals.settings import PRESETS
from tests.support.tiny import create_rectangle_dataset, create_tiny_proposal_settings

STORED = Path(__file__).parents[1] / "stored"
CUSTOM_CELL = {"bbox": [[1.0, 2.0, 3.0, 4.0]], "score": [0.5]}


@pytest.fixture(scope="module")
def proposer(tmp_path_factory):
    return hqp.SamProposer(create_tiny_proposal_settings(tmp_path_factory.mktemp("sam")))


@pytest.fixture(scope="module")
def data():
    return remove_proposals(create_rectangle_dataset([1, 2, 0, 1, 3, 1]))


def compute_sam_scores(proposer, rows):
    return [results.scores.tolist() for results in proposer([row["image"] for row in rows])]


def get_stored_scores(rows):
    return [row["proposals"]["score"] for row in rows]


def test_proposals_follow_shuffled_rows(proposer, data):
    rows = hqp.add_proposals(data.select([5, 0, 5, 2]), proposer, batch_size=3)
    assert rows["image_id"][:] == [5, 0, 5, 2]
    assert get_stored_scores(rows) == compute_sam_scores(proposer, rows)


def test_only_matching_and_custom_cells_are_reused(proposer, data, caplog):
    column._warn_once.cache_clear()
    same, other = (
        column.format_proposal_origin(proposer.settings),
        column.format_proposal_origin(replace(proposer.settings, nms_iou=0.2)),
    )
    cells = [CUSTOM_CELL | {"made_by": made_by} for made_by in (same, other, "custom", other)] + [
        CUSTOM_CELL,
        None,
    ]
    rows = [row | {"proposals": cell} for row, cell in zip(data, cells, strict=True)]

    results = column.get_or_generate_proposals(
        rows, load_reduced_images(data["image"][:]), proposer.settings, proposer
    )

    expected = compute_sam_scores(proposer, rows)
    expected[0] = expected[2] = [0.5]
    assert [proposals.scores.tolist() for proposals in results] == expected
    assert results[0].boxes_xyxy.tolist() == [[1, 2, 4, 6]]
    assert (caplog.text.count("other settings"), caplog.text.count("does not say")) == (1, 1)


def test_add_proposals_completes_mixed_column(proposer, data, tmp_path):
    other_proposer = hqp.SamProposer(replace(proposer.settings, max_proposals=1))
    custom = data.take(1).map(lambda _: {"proposals": CUSTOM_CELL | {"made_by": "custom"}})
    other = hqp.add_proposals(data.skip(1), other_proposer)
    mixed = concatenate_datasets([other, custom.cast(other.features)])

    completed = hqp.add_proposals(mixed, proposer)

    assert get_stored_scores(completed) == [*compute_sam_scores(proposer, other), [0.5]]
    hqp.save_detection_dataset(completed, tmp_path / "saved")
    loaded = hqp.load_detection_dataset(tmp_path / "saved")["train"]
    assert hqp.add_proposals(loaded, proposer) is loaded
    assert Path(proposer.settings.model).name not in loaded[0]["proposals"]["made_by"]


def test_column_without_origin_is_regenerated(proposer):
    rows = hqp.load_detection_dataset(STORED / "dataset-1")["train"]
    assert set(rows[0]["proposals"]) == {"bbox", "score"}
    assert get_stored_scores(hqp.add_proposals(rows, proposer)) == compute_sam_scores(proposer, rows)


def test_coverage_counts_objects_by_iou(data):
    dataset = data.select([0, 3])
    boxes = [row["bbox"][0] for row in dataset["objects"]]
    # 60% and 40% of each object's width.
    cells = [
        {"bbox": [[x, y, fraction * w, h]], "score": [1.0]}
        for (x, y, w, h), fraction in zip(boxes, (0.6, 0.4), strict=True)
    ]
    coverage = measure_coverage(dataset.add_column("proposals", cells))
    assert coverage == ProposalCoverage({0.3: 1.0, 0.5: 0.5, 0.7: 0.0}, 1.0, 2)


def test_propose_fills_cache_and_rejects_existing_output(proposer, data, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CASCADE_HQP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(PRESETS, "fast", proposer.settings)
    hqp.save_detection_dataset({"train": data.take(2), "validation": data.skip(2)}, "data", to="voc")

    with pytest.raises(hqp.InputError, match="already exists"):
        cli("propose", "data", "--out", "data")
    assert caches.get_cache_usage("proposals")[0] == 0
    assert "R@0.7" in cli("propose", "data", "--split", "val", "--out", "out").output

    assert caches.get_cache_usage("proposals")[0] == 4
    rows = hqp.load_detection_dataset("out")["validation"]
    assert get_stored_scores(rows) == compute_sam_scores(
        hqp.SamProposer(proposer.settings, cache=False), rows
    )
