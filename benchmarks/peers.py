"""What users would pick instead, each on one stream. `benchmarks.jobs` runs them, each in a process of its own.

Each function imports its libraries and returns one that learns the batches, which returns one that predicts.
"""

import io

import numpy as np
import pandas as pd

from imm.data.names import DEFAULT_ENCODER

# What imm chooses for these images.
BACKBONE, SIDE = "resnet18.a1_in1k", 64
BATCH_SIZE = 64


def allow_old_peers():
    """Avalanche and ASDL name TorchScript and distutils as they import. Both are gone, and neither is used here."""
    import setuptools  # noqa: F401
    import torch

    vars(torch.jit).setdefault("script", lambda function: function)


def boosting():
    """Refitted on all rows so far after each batch."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    def learn(batches):
        for count in range(1, len(batches) + 1):
            inputs = pd.concat(one.inputs for one in batches[:count])
            labels = np.concatenate([one.labels for one in batches[:count]])
            model = HistGradientBoostingClassifier(random_state=0).fit(inputs, labels)
        return model.predict

    return learn


def adaptive():
    from adaptive_classifier import AdaptiveClassifier

    def learn(batches):
        model = AdaptiveClassifier(DEFAULT_ENCODER)
        for batch in batches:
            model.add_examples(batch.inputs.iloc[:, 0].tolist(), batch.labels.tolist())
        return lambda inputs: [best[0][0] for best in model.predict_batch(inputs.iloc[:, 0].tolist(), k=1)]

    return learn


def avalanche(epochs=0):
    """`Cumulative` for this many epochs a batch, or with none, streaming LDA on the fixed backbone."""
    allow_old_peers()
    import timm
    import torch
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import as_taskaware_classification_dataset
    from avalanche.training import Cumulative, StreamingLDA
    from avalanche.training.plugins import EvaluationPlugin
    from PIL import Image

    def pixels(inputs):
        images = [Image.open(io.BytesIO(one)).convert("RGB").resize((SIDE, SIDE)) for one in inputs["image"]]
        scaled = torch.from_numpy(np.stack(images)) / 255 - torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN)
        return (scaled / torch.tensor(timm.data.IMAGENET_DEFAULT_STD)).permute(0, 3, 1, 2)

    def dataset(batch, classes):
        labels = np.searchsorted(classes, batch.labels)
        tensors = torch.utils.data.TensorDataset(pixels(batch.inputs), torch.from_numpy(labels))
        tensors.targets = labels.tolist()
        return as_taskaware_classification_dataset(tensors)

    def learn(batches):
        torch.manual_seed(0)
        classes = np.unique(np.concatenate([one.labels for one in batches]))
        model = timm.create_model(BACKBONE, pretrained=True, num_classes=len(classes) if epochs else 0)
        shared = {"criterion": torch.nn.CrossEntropyLoss(), "evaluator": EvaluationPlugin(loggers=[])}
        if epochs:
            optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
            own = {"model": model, "optimizer": optimizer, "train_epochs": epochs}
            strategy = Cumulative(**own, **shared, train_mb_size=BATCH_SIZE)
        else:
            own = {"slda_model": model.requires_grad_(False), "input_size": model.num_features}
            strategy = StreamingLDA(**own, **shared, num_classes=len(classes), train_mb_size=4 * BATCH_SIZE)
        for experience in benchmark_from_datasets(train=[dataset(one, classes) for one in batches]).train_stream:
            strategy.train(experience)

        @torch.no_grad()
        def predict(inputs):
            outputs = torch.cat([model.eval()(part) for part in pixels(inputs).split(256)])
            return classes[(outputs if epochs else strategy.predict(outputs)).argmax(1).numpy()]

        return predict

    return learn
