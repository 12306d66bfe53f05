"""Small data on disk, and ways to look at examples."""

import numpy as np
import pandas as pd
import torch
from PIL import Image


def write_folder(root, counts, size=(8, 6)):
    """Class folders of noise, each class's images depending on its name alone."""
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        generator = np.random.default_rng(list(name.encode()))
        for index in range(count):
            pixels = generator.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def everything(examples, batch_size=7, **options):
    inputs, labels = zip(*examples.batches(batch_size, **options), strict=True)
    return torch.cat(inputs), torch.cat(labels)


def digests(task):
    return task.train.digest, task.validation.digest, task.test.digest


WORDS = [
    "my",
    "card",
    "is",
    "lost",
    "stolen",
    "where",
    "the",
    "money",
    "went",
    "please",
    "help",
    "refund",
    "late",
    "parcel",
]


def write_encoder(folder):
    """A tiny BERT with random weights and its tokeniser, saved as `transformers` saves them."""
    from transformers import BertConfig, BertModel, BertTokenizer

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=22, **sizes)).save_pretrained(folder)
    return str(folder)


def messages(classes, count, seed=0):
    """Texts of four to twelve words, each full of the word that is its label."""
    random = np.random.default_rng(seed)
    labels = np.repeat(classes, count)
    texts = [" ".join([label] * 3 + list(random.choice(WORDS[5:11], random.integers(1, 10)))) for label in labels]
    return pd.DataFrame({"text": texts, "label": labels})


def customers(count, seed=0):
    """A table with numbers, whole numbers, dates, categories and blanks. What a customer spends decides the label."""
    random = np.random.default_rng(seed)
    level = random.integers(0, 3, count)
    frame = pd.DataFrame(
        {
            "spend": 1000 * level + random.normal(500, 50, count),
            "visits": pd.array(random.integers(0, 30, count), "Int64"),
            "joined": pd.Timestamp("2019-01-01") + pd.to_timedelta(random.integers(0, 30_000, count), "h"),
            "town": random.choice(["Ely", "York", "Bath"], count),
        }
    )
    blank = random.random(frame.shape) < [0, 0.05, 0.05, 0.05]
    return frame.mask(blank).assign(label=np.array(["low", "middle", "high"])[level])
