import json
import resource
from pathlib import Path

import pytest

from cascade_hqp.prediction.results_file import COCO_RESULTS, JSON_LINES, ResultsFile


@pytest.mark.parametrize("free_byte_count", [0, 1, 5, 30])
@pytest.mark.parametrize("saved_records", [[], [{"id": 1}, {"id": 2}]])
@pytest.mark.parametrize("results_format", [COCO_RESULTS, JSON_LINES], ids=["coco", "jsonl"])
def test_failed_write_keeps_earlier_records_parsable(results_format, saved_records, free_byte_count):
    path = Path(results_format.file_name)
    path.write_bytes(results_format.header + results_format.footer)
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    with path.open("r+b", buffering=0) as stream:
        results = ResultsFile(stream, results_format, len(results_format.header))
        results.append(saved_records)
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + free_byte_count, original_limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                results.append([{"id": 3}] * 10)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

    text = path.read_text()
    records = json.loads(text) if results_format is COCO_RESULTS else list(map(json.loads, text.splitlines()))
    assert records == saved_records
