"""An unmodified `Trainer` with our collator and metrics, on a tiny model."""

from transformers import Trainer, TrainingArguments

import cascade_hqp as hqp
from tests.support.tiny import COLORS, create_rectangle_dataset, create_tiny_model

PROCESSOR = hqp.CascadeHqpImageProcessor(size={"height": 32, "width": 32}, use_sam=False)
UNEVEN_BOX_COUNTS = [0, 1, 2, 3, 4]


def create_trainer(output_directory, model, train, trainer_class=Trainer, **arguments):
    arguments = {
        "remove_unused_columns": False,
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
    } | arguments
    return trainer_class(
        model=model,
        args=TrainingArguments(str(output_directory), per_device_eval_batch_size=2, **arguments),
        train_dataset=train,
        eval_dataset=create_rectangle_dataset(UNEVEN_BOX_COUNTS, seed=1),
        data_collator=hqp.DetectionCollator(PROCESSOR),
        compute_metrics=hqp.DetectionMetrics(PROCESSOR, list(COLORS)),
    )


def train_one_step_and_evaluate(output_directory, box_counts=(0, 0, 0, 3), **arguments):
    """With SGD the weight update is proportional to the gradient. Of two processes, one gets no objects."""
    model = create_tiny_model(denoising_box_noise=0, practice_anchors=0)
    options = {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "max_steps": 1}
    create_trainer(
        output_directory, model, create_rectangle_dataset(box_counts), **options, **arguments
    ).train()
    scores = create_trainer(output_directory, create_tiny_model(), None).evaluate()
    return model.state_dict(), {
        name: value for name, value in scores.items() if name.startswith(("eval_a", "eval_voc"))
    }
