"""What is fetched from Hugging Face, or from a folder saved by `transformers`, besides weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from imm.data.packing import packed
from imm.errors import ImmError

MAX_TOKENS = 256


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Give the `transformers` module, without its warnings and progress bars."""
    transformers: Any = import_module("transformers")
    verbosity, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()


@contextmanager
def fetching(name: str) -> Iterator[Any]:
    """Give the `transformers` module, and name the encoder if it cannot be loaded."""
    try:
        with quiet_transformers() as transformers:
            yield transformers
    except (OSError, ValueError) as error:
        raise ImmError(f"Cannot load the text encoder '{name}': {str(error).strip().splitlines()[0]}") from error


@cache
def encoder_config(name: str) -> dict[str, Any]:
    """Enough to build the encoder again with no download."""
    with fetching(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    stored: dict[str, Any] = json.loads(config.to_json_string(use_diff=True))
    return {key: value for key, value in stored.items() if key != "transformers_version"}


@cache
def encoder_tokenizer(name: str) -> tuple[str, int]:
    """The packed tokeniser, and the most tokens that a text keeps."""
    with fetching(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ImmError(f"The text encoder '{name}' has no tokenizer.json, so its tokeniser cannot be stored.")
    # RoBERTa's positions start at 2.
    positions = encoder_config(name).get("max_position_embeddings", MAX_TOKENS + 2) - 2
    return packed(tokenizer.backend_tokenizer.to_str().encode()), min(MAX_TOKENS, tokenizer.model_max_length, positions)
