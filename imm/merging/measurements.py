"""The Fisher and covariances of a checkpoint that was made outside imm, kept with it for later merges."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from imm.data.examples import Examples
from imm.data.stores import sha256
from imm.errors import ImmError
from imm.models import hugging_face
from imm.models.checkpoint import load_checkpoint, read_state_dict, stored_names
from imm.models.head import find_head
from imm.models.outputs import Inputs
from imm.posterior import Posterior
from imm.statistics.covariance import estimate_covariances
from imm.statistics.fisher.estimate import estimate_fisher

BATCH_SIZE = 32
MOST_TOKENS = 512


def statistics_path(checkpoint: Path) -> Path:
    """Its name does not end in .safetensors, because some servers load every such file in a folder."""
    return checkpoint / "imm.statistics" if checkpoint.is_dir() else Path(f"{checkpoint}.statistics")


def stored_statistics(checkpoint: Path, weights: Mapping[str, Tensor]) -> Posterior | None:
    if not statistics_path(checkpoint).exists():
        return None
    stored = Posterior.load(statistics_path(checkpoint))
    if stored.details.get("weights") != sha256(dict(weights)):
        raise ImmError(f"{checkpoint} has changed since it was measured. Run `imm measure` on it again.")
    return stored


def measure_folder(folder: Path, texts: Sequence[str], estimator: str, device: torch.device) -> Path:
    """Measure a Hugging Face text classifier on these texts, and return the file that was written."""
    model, tokenizer = hugging_face.open_model(folder), hugging_face.open_tokenizer(folder)
    if not type(model).__name__.endswith("ForSequenceClassification"):
        raise ImmError(f"{folder} is a {type(model).__name__}. Only text classifiers' folders can be measured.")
    if tokenizer is None:
        raise ImmError(f"{folder} has no tokenizer. Save it there with tokenizer.save_pretrained().")
    digest = sha256(dict(model.state_dict()))
    longest = min(
        tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", MOST_TOKENS), MOST_TOKENS
    )
    # A model branches on an attention mask, which would keep the Fisher to one example at a time.
    options = {"truncation": True, "max_length": longest, "return_tensors": "pt", "return_attention_mask": False}
    encoded = [dict(tokenizer(text, **options)) for text in texts]

    def length(one: dict[str, Tensor]) -> int:
        return one["input_ids"].shape[1]

    # Texts of equal length need no padding. Without a padding token, a decoder takes one text at a time.
    size = 1 if getattr(model.config, "pad_token_id", None) is None else BATCH_SIZE
    runs = [list(run) for _, run in groupby(sorted(encoded, key=length), length)]
    parts = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
    batches = [
        ({key: torch.cat([one[key] for one in part]) for key in part[0]}, torch.zeros(len(part))) for part in parts
    ]
    names = {name: name for name in model.state_dict()}
    return _measure(folder, digest, model.to(device), batches, names, estimator)


def measure_state_dict(path: Path, model: nn.Module, examples: Examples, estimator: str, device: torch.device) -> Path:
    """Load the checkpoint into the model, measure it on the examples, and return the file that was written."""
    state, batches = read_state_dict(path), list(examples.batches(BATCH_SIZE))
    try:
        head = find_head(model, batches[0][0])
    except (RuntimeError, TypeError) as error:
        raise ImmError(f"The model cannot run on these inputs: {' '.join(str(error).split())[:200]}") from error
    names = stored_names(state, model, head, path)
    if lacking := set(head) - names.keys():
        raise ImmError(f"Checkpoint {path} lacks '{min(lacking)}', which the model has.")
    load_checkpoint(model, head, path)
    return _measure(path, sha256(state), model.to(device), batches, names, estimator)


def _measure(
    checkpoint: Path,
    digest: str,
    model: nn.Module,
    batches: Sequence[tuple[Inputs, Tensor]],
    names: Mapping[str, str],
    estimator: str,
) -> Path:
    """`names` has the checkpoint's name for each of the model's. The labels are not used."""
    model.float()
    fisher, covariances = estimate_fisher(model, batches, estimator), estimate_covariances(model, batches)
    # A checkpoint may hold a tied weight under any of its names.
    tensors: dict[str, Any] = model.state_dict(keep_vars=True)
    by_tensor = {tensors[name]: value for name, value in fisher.items()}
    Posterior(
        {},
        fisher={stored: by_tensor[tensors[name]] for name, stored in names.items() if tensors.get(name) in by_tensor},
        covariances={names[name]: value for name, value in covariances.items()},
        count=sum(len(labels) for _, labels in batches),
        details={"weights": digest, "estimator": estimator},
    ).save(statistics_path(checkpoint))
    return statistics_path(checkpoint)
