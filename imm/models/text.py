"""A classifier of texts, on any Hugging Face encoder."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from imm.data.text.hub import encoder_config, fetching
from imm.hardware import fast_attention

_BERT_FAMILY = ("bert", "roberta", "xlm-roberta", "distilbert")


class TextClassifier(nn.Module):
    """A linear head on the mean of a text's token vectors, and on the row's other columns if it has any."""

    def __init__(self, encoder: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(features, classes)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, columns: Tensor | None = None) -> Tensor:
        mask = attention_mask[:, None, None, :].bool() if self._takes_ready_mask else attention_mask
        with fast_attention():
            tokens = self.encoder(input_ids=input_ids, attention_mask=mask).last_hidden_state
        features = masked_mean(tokens, attention_mask)
        logits: Tensor = self.head(features if columns is None else torch.cat([features, columns], 1))
        return logits

    @property
    def _takes_ready_mask(self) -> bool:
        """transformers branches on a plain mask's values, which stops `vmap` and so makes the Fisher slow."""
        config: Any = self.encoder.config
        plain = config.model_type in _BERT_FAMILY and not getattr(config, "is_decoder", False)
        return plain and config._attn_implementation == "sdpa"


def masked_mean(tokens: Tensor, attention_mask: Tensor) -> Tensor:
    """From [examples, tokens, features] to [examples, features], leaving the padding out."""
    mask = attention_mask[..., None].float()
    return (tokens * mask).sum(1) / mask.sum(1)


def text_classifier(
    name: str,
    pretrained: bool,
    input_shape: Sequence[int] | None,
    num_classes: int,
    config: Mapping[str, Any] | None = None,
    **changes: Any,
) -> TextClassifier:
    """`input_shape` is that of the other columns. With a stored `config` and no weights, nothing is downloaded."""
    stored = {**(config or encoder_config(name)), **changes}
    with fetching(name) as transformers:
        settings = transformers.AutoConfig.for_model(**stored)
        options = {"dtype": torch.float32, "trust_remote_code": False}
        if pretrained:
            # On a GPU, transformers would otherwise download kernels from the Hub and run them.
            model = transformers.AutoModel.from_pretrained(name, config=settings, use_kernels=False, **options)
        else:
            model = transformers.AutoModel.from_config(settings, **options)
    encoder = model.get_encoder() if settings.is_encoder_decoder else model
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None  # its output is never used, and not every checkpoint has its weights
    return TextClassifier(encoder, settings.hidden_size + (input_shape[0] if input_shape else 0), num_classes).train()
