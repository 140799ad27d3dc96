import base64
from xml.etree import ElementTree

import matplotlib as mpl

from cascade_hqp.report.charts import plot_score_bars


def read_texts(data_uri):
    svg = ElementTree.fromstring(base64.b64decode(data_uri.partition(",")[2]))
    return {element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")}


def test_labels_stay_literal_text():
    names = ["<script>&", r"$\undefined$"]

    chart = plot_score_bars(dict(zip(names, [0.256, None], strict=True)), "AP")

    assert {*names, "25.6", "no objects"} <= read_texts(chart)


def test_chart_is_reproducible_and_ignores_user_style():
    expected = plot_score_bars({"small": 0.5}, "AP")

    with mpl.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert plot_score_bars({"small": 0.5}, "AP") == expected
        assert mpl.rcParams["axes.facecolor"] == "black"
