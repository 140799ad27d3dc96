from .comparison import Comparison as Comparison
from .comparison import compare_evaluations as compare_evaluations
from .inference import evaluate_detector as evaluate_detector
from .inference import predict_dataset as predict_dataset
from .scoring import Evaluation as Evaluation
from .scoring import evaluate_results as evaluate_results
