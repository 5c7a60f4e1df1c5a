"""`demoreel train`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from demoreel.cli.arguments import parse_mapping, parse_size
from demoreel.cli.edits import edited_sources
from demoreel.storage.locations import as_path, redact

if TYPE_CHECKING:
    from demoreel.trainers.lerobot.script import Choice

PASSES_FLAGS_ON = True
_PATHS = ("--mix", "--pack", "--describe", "--marks")
_MIX = "Also train on this dataset. May be repeated."
_WEIGHTS = "Each dataset's share of the samples, as in 3,1. By default every step is as likely as any other."
_MAP = "Give the policy this field under this name, or with no NAME leave it out. May be repeated."
_PACK = "Write a pack here, or reuse the one that is there, and train from it."
_POOL = "Decode runs of frames into a pool of this size, such as 2GB, and draw batches from that."


def train(
    context: typer.Context,
    trainer: Annotated[str, typer.Argument(metavar="TRAINER", help="lerobot or robomimic, followed by its own flags.")],
    mix: Annotated[list[str] | None, typer.Option(metavar="PATH", help=_MIX)] = None,
    weights: Annotated[str | None, typer.Option(metavar="NUMBER,...", help=_WEIGHTS)] = None,
    mapping: Annotated[list[str] | None, typer.Option("--map", metavar="KEY=NAME", help=_MAP)] = None,
    size: Annotated[str | None, typer.Option(metavar="HxW", help="Resize every frame, as in 224x224.")] = None,
    pack: Annotated[str | None, typer.Option(metavar="FOLDER", help=_PACK)] = None,
    pool: Annotated[str | None, typer.Option(metavar="SIZE", help=_POOL)] = None,
) -> None:
    """Run LeRobot's or robomimic's trainer on data in any format.

    Every flag that is not listed here goes to lerobot-train, whose --dataset.root or --dataset.repo_id may name
    anything that demoreel opens. A checkpoint keeps the flags below, so --resume=true needs none of them.
    For LeRobot's own flags, run lerobot-train --help.

    robomimic takes only the flags of its own train.py, whose --dataset or train.data may name anything as well.
    """
    if trainer not in ("lerobot", "robomimic"):
        raise ValueError("The first word after train is the trainer, as in: demoreel train lerobot --dataset.root=PATH")
    # The flags are taken from the context, since those of a checkpoint fill in for any that is not given.
    options = {one.opts[0]: str(one.name) for one in context.command.params if one.opts[0].startswith("--")}
    values = {flag: context.params.get(name) for flag, name in options.items()}
    given = {
        flag: _portable(flag, value) for flag, value in values.items() if value is not False and value not in (None, ())
    }

    if trainer == "robomimic":
        if given:
            raise ValueError(f"{next(iter(given))} is for lerobot. robomimic's datasets take options in train.data.")
        from demoreel.trainers import robomimic

        return robomimic.train(context.args)
    from demoreel.trainers.lerobot import script

    def choose(root: str, saved: Mapping[str, Any]) -> "Choice":
        if unknown := sorted(saved.keys() - options.keys()):
            raise ValueError(f"The checkpoint was trained with {unknown[0]}, which this demoreel lacks. Upgrade it.")
        flags = {**saved, **given}
        sources = edited_sources([root, *flags.get("--mix", [])], {options[flag]: flags[flag] for flag in flags})
        datasets = sources.open_each()
        return script.Choice(
            flags,
            datasets,
            parse_mapping(flags.get("--map", []), [key for data in datasets for key in data.fields]),
            parse_size(flags.get("--size")),
            _parse_weights(flags.get("--weights")),
            flags.get("--pack"),
            int(flags["--pool"]) if flags.get("--pool", "").isdecimal() else flags.get("--pool"),
        )

    script.train(context.args, choose)


def _portable(flag: str, value: Any) -> Any:
    """Make a flag's value fit for a checkpoint, which may be resumed from another folder and must hold no secret."""
    if isinstance(value, list | tuple):
        return [_portable(flag, one) for one in value]
    return redact(as_path(value)) if flag in _PATHS else value


def _parse_weights(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"--weights is a number for each dataset, such as 3,1; not {text!r}.") from None
