"""Fine-tune and evaluate Cascade HQP-DETR with an unmodified `Trainer`.

python -m scripts.examples.finetune_with_trainer --data DATA --output_dir runs/mine --learning_rate 5e-4
"""

from dataclasses import dataclass

from transformers import (
    AutoImageProcessor,
    AutoModelForObjectDetection,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

import cascade_hqp as hqp
from cascade_hqp.data.splits import training_splits


@dataclass
class ScriptArguments:
    data: str  # A dataset directory, annotation file or Hub id.
    checkpoint: str | None = None  # Without one, only the backbone is pretrained.


def main(command_line: list[str] | None = None) -> dict[str, float]:
    parser = HfArgumentParser([ScriptArguments, TrainingArguments])
    parser.set_defaults(
        remove_unused_columns=False, max_grad_norm=0.1, learning_rate=5e-4, num_train_epochs=12
    )
    inputs, arguments = parser.parse_args_into_dataclasses(command_line)
    set_seed(arguments.seed)

    train, validation = training_splits(hqp.load_detection_dataset(inputs.data))
    names = hqp.class_names(train)
    if inputs.checkpoint is None:
        model, processor = hqp.create_detector(names)
    else:
        processor = AutoImageProcessor.from_pretrained(inputs.checkpoint)
        model = AutoModelForObjectDetection.from_pretrained(
            inputs.checkpoint, id2label=dict(enumerate(names)), ignore_mismatched_sizes=True
        )
    train = hqp.add_proposals(train, processor.proposer)
    validation = hqp.add_proposals(validation, processor.proposer)

    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=hqp.augmented(train),
        eval_dataset=validation,
        data_collator=hqp.DetectionCollator(processor),
        compute_metrics=hqp.DetectionMetrics(processor, names),
        processing_class=processor,
    )
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    metrics = trainer.evaluate()
    model.config.score_threshold = metrics["eval_score_threshold"]
    trainer.save_model()
    trainer.save_metrics("eval", metrics)
    return metrics


if __name__ == "__main__":
    main()
