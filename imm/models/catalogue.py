"""Networks by name."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, cast

from torch import nn

from imm.data.images.pixels import ImagePreprocessing
from imm.data.names import is_encoder
from imm.errors import ImmError
from imm.factories import load_factory
from imm.models.builtin import cnn, mlp
from imm.models.text import text_classifier

BUILT_IN: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "cnn": cnn}
# What torchvision changes in these models when it loads their published weights.
_AS_PUBLISHED = {
    ("torchvision", "googlenet"): {"transform_input": True, "aux_logits": False, "init_weights": False},
    ("torchvision", "inception_v3"): {"transform_input": True, "init_weights": False},
}


def locate(name: str) -> tuple[Literal["built-in", "factory", "torchvision", "timm", "transformers"], str]:
    """Say where a model comes from. A bare name is torchvision's if it has one, and otherwise timm's."""
    if name in BUILT_IN:
        return "built-in", name
    if ":" in name:
        return "factory", name
    if is_encoder(name):
        return "transformers", name
    library, _, bare = name.rpartition("/")
    known = list(BUILT_IN)
    if library in ("", "torchvision") and "." not in bare:
        import torchvision

        known += torchvision.models.list_models(torchvision.models)
        if bare in known:
            return "torchvision", bare
    if library in ("", "timm"):
        import timm

        if timm.is_model(bare):
            return "timm", bare
        known += timm.list_models()
    near = difflib.get_close_matches(bare, known, 1)
    raise ImmError(
        f"Unknown model '{name}'. "
        + (
            f"Did you mean '{near[0]}'?"
            if near
            else "Use mlp, cnn, a torchvision or timm name, OWNER/ENCODER or FILE.py:FACTORY."
        )
    )


def build_model(
    name: str,
    input_shape: Sequence[int] | None,
    num_classes: int,
    options: Mapping[str, Any] | None = None,
    pretrained: bool = False,
) -> nn.Module:
    """Build a network. A torchvision or timm network keeps its own number of outputs, if it has any."""
    source, bare = locate(name)
    factory: Callable[..., nn.Module]
    if source == "timm":
        import timm

        factory, own = partial(timm.create_model, bare, pretrained=pretrained), timm.get_pretrained_cfg(bare)
        # A transformer is built for one size of image, and timm resamples its position embeddings to another.
        if own and own.fixed_input_size and input_shape and tuple(input_shape[1:]) != tuple(own.input_size[1:]):
            factory = partial(factory, img_size=tuple(input_shape[1:]))
    elif source == "torchvision":
        import torchvision

        factory = partial(torchvision.models.get_model, bare, weights="DEFAULT" if pretrained else None)
    elif source == "transformers":
        factory = partial(text_classifier, bare, pretrained)
    else:
        if pretrained and source == "built-in":
            raise ImmError(f"There are no published weights for '{name}'. Give it a checkpoint.")
        factory = BUILT_IN[bare] if source == "built-in" else load_factory(bare)
    model: Any = call_factory(name, factory, {"input_shape": input_shape, "num_classes": num_classes}, options or {})
    if source == "timm" and getattr(model, "num_classes", None) == 0:  # as DINOv2 and SigLIP are published
        model.reset_classifier(max(1, num_classes))
    return cast(nn.Module, model)


def without_download(name: str, options: Mapping[str, Any], pretrained: bool, **others: Any) -> dict[str, Any]:
    """The arguments of `build_model` for the same network with random weights, for stored ones to replace."""
    published = _AS_PUBLISHED.get(locate(name), {}) if pretrained else {}
    return {"name": name, "options": {**published, **options}, "pretrained": False, **others}


def call_factory(
    name: str, factory: Callable[..., nn.Module], offered: Mapping[str, Any], options: Mapping[str, Any]
) -> nn.Module:
    """Call with all the `options`, and with those of the `offered` arguments that the factory names."""
    accepted = inspect.signature(factory).parameters
    try:
        model = factory(**{key: value for key, value in offered.items() if key in accepted} | dict(options))
    except ImmError:
        raise
    except Exception as error:
        raise ImmError(f"Could not build model '{name}': {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise ImmError(f"Model factory '{name}' returned a {type(model).__name__}, not an nn.Module.")
    return model


def own_preprocessing(name: str) -> ImagePreprocessing | None:
    """How a torchvision or timm model expects its images. Downloads nothing."""
    source, bare = locate(name)
    if source == "timm":
        import timm

        try:
            config = timm.get_pretrained_cfg(bare)
        except RuntimeError as error:
            raise ImmError(f"Unknown model '{name}': {error}") from error
        if config is not None:
            channels, *size = config.input_size
            return ImagePreprocessing(
                size=(size[0], size[1]),
                channels=channels,
                mean=tuple(config.mean),
                std=tuple(config.std),
                crop=config.crop_pct,
                interpolation=config.interpolation,
                crop_mode=config.crop_mode,
            )
    if source == "torchvision":
        import torchvision

        preset = torchvision.models.get_model_weights(bare).DEFAULT.transforms()
        return ImagePreprocessing(
            size=(preset.crop_size[0], preset.crop_size[0]),
            channels=3,
            mean=tuple(preset.mean),
            std=tuple(preset.std),
            crop=preset.crop_size[0] / preset.resize_size[0],
            interpolation=preset.interpolation.value,
        )
    return None
