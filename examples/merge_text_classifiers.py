"""Fine-tune one text encoder twice with plain transformers, then merge the two with the `imm` command.

    python examples/merge_text_classifiers.py train.csv test.csv work

Both tables have the columns `text` and `label`. The first 20 labels by name are used, and each fine-tune gets a
random half of their training rows.
"""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES, EPOCHS, BATCH_SIZE, LEARNING_RATE = 20, 4, 16, 2e-4


def fine_tune(rows: pd.DataFrame, classes: list[str], folder: Path) -> None:
    torch.manual_seed(0)  # Both start from the same new head.
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    model = AutoModelForSequenceClassification.from_pretrained(ENCODER, id2label=dict(enumerate(classes))).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(rows)).split(BATCH_SIZE)]
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in batches:
        some = rows.iloc[batch.tolist()]
        inputs = tokenizer(some["text"].tolist(), padding=True, truncation=True, return_tensors="pt")
        model(**inputs, labels=torch.tensor([classes.index(name) for name in some["label"]])).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def accuracy(folder: Path, rows: pd.DataFrame) -> float:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)
    texts, answers = rows["text"].tolist(), []
    for start in range(0, len(texts), BATCH_SIZE):
        inputs = tokenizer(texts[start : start + BATCH_SIZE], padding=True, truncation=True, return_tensors="pt")
        answers += [model.config.id2label[best] for best in model(**inputs).logits.argmax(1).tolist()]
    return float((rows["label"] == answers).mean())


def imm(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "imm_flows", *arguments], check=True)


def main(train_file: Path, test_file: Path, work: Path) -> None:
    train, test = (pd.read_csv(file, dtype=str) for file in (train_file, test_file))
    classes = sorted(set(train["label"]))[:CLASSES]
    train, test = (rows[rows["label"].isin(classes)] for rows in (train.sample(frac=1, random_state=0), test))
    work.mkdir()
    for name, half in (("first", train[::2]), ("second", train[1::2])):
        fine_tune(half, classes, work / name)
        half.to_csv(work / f"{name}.csv", index=False)
        imm("measure", work / name, work / f"{name}.csv")
    for method in ("mean", "mode", "cov"):
        imm("merge", work / "first", work / "second", "--method", method, "--out", work / method)
    for name in ("first", "second", "mean", "mode", "cov"):
        print(f"{name}: {accuracy(work / name, test):.1%} of {len(test)} test rows")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
