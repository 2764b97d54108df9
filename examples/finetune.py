"""Fine-tunes a text classifier with the Hugging Face `Trainer`, and goes on after a kill.

    python examples/finetune.py MODEL s3://bucket/reviews OUTPUT_FOLDER

The data is Parquet or JSON Lines with `text` and `label`, in a train and a test split.
Comments mark the lines that differ from a script that uses `datasets`.
"""

import json
import os
import sys
from typing import Any

import tailcut.torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

SPLITS = ("train", "test")


def main(name: str, root: str, output: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def encode(row: dict[str, Any]) -> dict[str, Any]:
        # New:
        row = json.loads(row["data"]) if "data" in row else row
        return {**tokenizer(row["text"], truncation=True, max_length=128), "label": row["label"]}

    # Was: train, test = (datasets.load_dataset(root, split=it).map(encode) for it in SPLITS)
    train, test = (tailcut.Dataset(root, split=it, transform=encode) for it in SPLITS)
    arguments = transformers.TrainingArguments(
        output, num_train_epochs=2, eval_strategy="epoch", save_steps=5, save_total_limit=2
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=train, eval_dataset=test, processing_class=tokenizer
    )
    # New:
    tailcut.torch.adopt(trainer)
    last = get_last_checkpoint(output) if os.path.isdir(output) else None
    trainer.train(resume_from_checkpoint=last)


if __name__ == "__main__":
    main(*sys.argv[1:])
