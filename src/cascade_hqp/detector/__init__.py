"""Every kind of detector, behind one interface."""

from cascade_hqp.detector.base import Detector, DetectorFactory
from cascade_hqp.detector.loading import get_detector_class, load_detector
from cascade_hqp.detector.prediction import Prediction

Detector._factory = DetectorFactory(get_detector_class, load_detector)

__all__ = ["Detector", "Prediction"]
