from .dataset_page import write_dataset_report as write_dataset_report
from .evaluation_page import write_evaluation_report as write_evaluation_report
from .summary import DatasetSummary as DatasetSummary
from .summary import summarize_dataset as summarize_dataset
