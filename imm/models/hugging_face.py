"""Hugging Face model folders, read and written by `transformers`. No code in a folder is run."""

import json
import pickle
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from imm.data.text.hub import quiet_transformers
from imm.errors import ImmError

# What prepares a model's inputs and pools its outputs. A trainer's optimiser state and logs are left behind.
_COMPANIONS = (
    "tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model", "chat_template*",
    "*processor_config.json", "modules.json", "sentence_*_config.json", "config_sentence_transformers.json",
    "[0-9]_*/config.json",
)  # fmt: skip
_ADAPTER_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}


def is_model_folder(path: Path) -> bool:
    return (path / "config.json").is_file() or is_adapter_folder(path)


def is_adapter_folder(path: Path) -> bool:
    return (path / "adapter_config.json").is_file()


def open_model(folder: Path) -> Any:
    """The folder's whole model. A PEFT adapter is added to the weights of the base model that it names."""
    if dense := [file for names in ("*.safetensors", "*.bin") for file in folder.glob(f"[0-9]_*/{names}")]:
        raise ImmError(f"{dense[0]} holds weights outside the transformers model, which would be left out.")
    if is_adapter_folder(folder):
        return _open_adapted(folder)
    with _reading(folder) as transformers:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model, loading = _architecture(config).from_pretrained(
            folder, dtype="auto", use_kernels=False, output_loading_info=True
        )
    if lacking := loading["missing_keys"]:
        raise ImmError(f"{folder} lacks '{min(lacking)}', which a {type(model).__name__} has.")
    if extra := loading["unexpected_keys"]:
        raise ImmError(f"{folder} holds '{min(extra)}', which a {type(model).__name__} does not have.")
    return model


def open_base(name: str, like: Any) -> tuple[Any, set[str]]:
    """A folder or hub model as the same class as `like`, and the names of the tensors that it has no values for."""
    with _reading(name):
        model, loading = type(like).from_pretrained(name, dtype="auto", use_kernels=False, output_loading_info=True)
    return model, set(loading["missing_keys"])


def open_tokenizer(folder: Path) -> Any:
    """The folder's tokenizer, or for an adapter without one its base model's. None if there is none."""
    source: Path | str = folder
    if not any(any(folder.glob(names)) for names in ("tokenizer*", "vocab*")):
        if not is_adapter_folder(folder):
            return None
        source = _base_of(folder)
        if Path(source).is_dir():
            return open_tokenizer(Path(source))
    with _reading(source) as transformers:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def class_names(model: Any) -> tuple[str, ...]:
    """The names of the outputs, or nothing if they are only numbered."""
    names = tuple(name for _, name in sorted((model.config.id2label or {}).items()))
    return () if names == tuple(f"LABEL_{number}" for number in range(len(names))) else names


def head_names(model: Any) -> tuple[str, ...]:
    """The tensors whose shape follows the number of classes."""
    config = type(model.config).from_dict(model.config.to_dict())
    config.num_labels += 1
    with torch.device("meta"):
        wider = type(model)(config).state_dict()
    return tuple(name for name, tensor in model.state_dict().items() if tensor.shape != wider[name].shape)


def save_model(model: Any, classes: Sequence[str], like: Path, out: Path) -> None:
    """Write the model, with the tokenizer and other companions of the folder `like`."""
    if classes:
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: number for number, name in enumerate(classes)}
    with quiet_transformers():
        model.save_pretrained(out)
    if is_adapter_folder(like) and (tokenizer := open_tokenizer(like)) is not None:
        tokenizer.save_pretrained(out)
    for file in (file for names in _COMPANIONS for file in like.glob(names) if file.is_file()):
        (copy := out / file.relative_to(like)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def _open_adapted(folder: Path) -> Any:
    base = _base_of(folder)
    with _reading(folder) as transformers:
        peft = _library("peft")
        adapter, stored = peft.PeftConfig.from_pretrained(str(folder)), peft.load_peft_weights(str(folder), "cpu")
        if adapter.is_prompt_learning:
            raise ImmError(f"{folder} holds a learnt prompt, which is no update of the weights and cannot be merged.")
        described = folder if (folder / "config.json").is_file() else base
        config = transformers.AutoConfig.from_pretrained(described, trust_remote_code=False)
        # An adapter does not record how many classes its own head has.
        heads = [
            one
            for name, one in stored.items()
            if name.endswith((".classifier.weight", ".score.weight", ".classifier.out_proj.weight"))
        ]
        if heads and len(heads[0]) != config.num_labels:
            config.num_labels = len(heads[0])
        task = _ADAPTER_TASKS.get(adapter.task_type)
        model, loading = (getattr(transformers, task) if task else _architecture(config)).from_pretrained(
            base, config=config, dtype="auto", ignore_mismatched_sizes=True, use_kernels=False, output_loading_info=True
        )
        drawn = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
        if lacking := drawn - {name.removeprefix("base_model.model.") for name in stored}:
            raise ImmError(f"Neither the adapter {folder} nor its base model {base} holds '{min(lacking)}'.")
        return peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu").merge_and_unload()


def _base_of(folder: Path) -> str:
    with _reading(folder):
        base = json.loads((folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    if not base:
        raise ImmError(f"The adapter {folder} names no base model. Set base_model_name_or_path in adapter_config.json.")
    return str(base)


def _architecture(config: Any) -> Any:
    transformers, name = _library("transformers"), (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, name):
        raise ImmError(f"{config.name_or_path} is a {name}, which is not one of transformers' own models.")
    return getattr(transformers, name)


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ImmError(f"This folder needs the {error.name} package. Install it with pip.") from error


@contextmanager
def _reading(source: Path | str) -> Iterator[Any]:
    try:
        with quiet_transformers() as transformers:
            yield transformers
    except (OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise ImmError(f"Cannot load {source}: {' '.join(str(error).split())[:300]}") from error
