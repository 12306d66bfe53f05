"""Measuring and merging checkpoints that were made outside imm. Nothing here needs a workspace or a server."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from imm.errors import ImmError


def _options(context: click.Context, parameter: click.Parameter, settings: Sequence[str]) -> dict[str, Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        return {key: YAML(typ="safe").load(value) for key, value in (setting.split("=", 1) for setting in settings)}
    except ValueError, YAMLError:
        raise click.BadParameter("expected KEY=VALUE, such as hidden=[64,64]") from None


@click.command()
@click.argument("checkpoint", type=click.Path(exists=True, path_type=Path))
@click.argument("data")
@click.option("--model", metavar="NAME", help="A state dict's model: a torchvision or timm name, or FILE.py:FACTORY.")
@click.option("--option", multiple=True, callback=_options, metavar="KEY=VALUE", help="An argument of that model.")
@click.option("--text", default="text", show_default=True, metavar="COLUMN", help="The column that holds the text.")
@click.option(
    "--examples", default=1000, type=click.IntRange(1), show_default=True, help="Measure on at most this many."
)
@click.option("--estimator", default="sampled", type=click.Choice(["sampled", "exact"]), show_default=True)
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, cuda:N or mps.")
def measure(
    checkpoint: Path,
    data: str,
    model: str | None,
    option: dict[str, Any],
    text: str,
    examples: int,
    estimator: str,
    device: str,
) -> None:
    """Measure a checkpoint's Fisher and covariances on its training data, for `imm merge`.

    For a Hugging Face folder, DATA is a table with a column of text. For a state dict, it is FILE.py:FACTORY for a
    Dataset of the model's inputs, or a folder of images if the model is torchvision's or timm's.
    """
    from imm.hardware import pick_device
    from imm.merging import measurements, samples
    from imm.models.catalogue import build_model, own_preprocessing
    from imm.models.hugging_face import is_model_folder

    place = pick_device(device)
    if is_model_folder(checkpoint):
        if model or option:
            raise click.UsageError("A Hugging Face folder describes its own model, so it takes no --model or --option.")
        texts = samples.draw_texts(Path(data), text, examples)
        count, written = len(texts), measurements.measure_folder(checkpoint, texts, estimator, place)
    elif model:
        drawn = samples.draw_examples(data, own_preprocessing(model), examples)
        # The head takes its size from the checkpoint.
        network = build_model(model, drawn.store.shape, 2, option)
        count, written = len(drawn), measurements.measure_state_dict(checkpoint, network, drawn, estimator, place)
    else:
        raise click.UsageError("A state dict does not describe its model. Name it with --model.")
    click.echo(f"Measured {count} examples. Wrote {written}.")


def are_checkpoints(sources: Sequence[str]) -> bool:
    """Whether these are state dicts or model folders, and not a run, a project or files from `Posterior.save`."""
    paths = [Path(source) for source in sources if Path(source).suffix.lower() not in (".yaml", ".yml")]
    if not (paths := [path for path in paths if path.exists()]):
        return False
    from imm.merging.checkpoints import is_checkpoint

    if len(kinds := set(map(is_checkpoint, paths))) > 1:
        raise ImmError("Some of these are posteriors and some are plain checkpoints. Merge files of one kind.")
    return kinds.pop()


def merge_checkpoints(
    sources: Sequence[str],
    method: str | None,
    alpha: Sequence[float] | None,
    scale: float | None,
    base: str | None,
    out: Path | None,
) -> None:
    if out is None:
        raise click.UsageError("Say where to write the merged checkpoint with --out.")
    from imm.merging import checkpoints
    from imm.models.adapters import adapter_pairs

    weights = alpha[0] if alpha and len(alpha) == 1 else alpha
    merged = checkpoints.merge_checkpoints(list(map(Path, sources)), out, method, weights, base=base, scale=scale)
    recipe = merged.details["merge"]
    click.echo(f"Merged by {recipe['method']} with α = {', '.join(f'{one:.3g}' for one in recipe['alpha'])}.")
    if ranks := [len(merged.mean[down]) for down in adapter_pairs(merged.mean)]:
        click.echo(f"The adapters now have rank up to {max(ranks)}. Keep their scale, lora_alpha / r, as it was.")
    click.echo(f"Wrote {out}.")
