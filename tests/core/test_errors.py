import sys

import pytest

from cascade_hqp.core.errors import MissingExtraError, require_extra


def test_reports_python_version_for_unavailable_extra(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 15, 0))
        patch.setitem(sys.modules, "onnxruntime", None)

        with pytest.raises(MissingExtraError) as raised, require_extra("onnx", "Exporting"):
            pass

    assert "onnxruntime, which has no build for Python 3.15. With Python 3.14" in str(raised.value)
