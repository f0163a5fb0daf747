"""The settings of each job. Each field is a flag of its command, so this imports nothing slow."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from train.run.flags import REQUIRED, JoinedSizes, bits, count, flag, positive, probability, size, whole

_SIZES: dict[str, Any] = {"nargs": "+", "action": JoinedSizes, "metavar": "N"}
_BACKBONE = "a keras-hub preset, a name on Hugging Face or a local folder"
_IMAGES = "an .npz file, a folder of images or a TFDS name"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """What every job that exports a model takes."""

    data: str | None = flag(None, _IMAGES, recorded=False)
    train_size: int | None = flag(None, "how many examples to train on", count)
    size: int | None = flag(
        None, "train for a code of this many bytes, such as 2kB, and export its model", size, recorded=None
    )
    seed: int = flag(0, "fixes the splits, the initial weights and the noise (default: 0)", whole)
    independent: bool = flag(
        False, "declare that equal rows are chance and not copies, and that dates give no order", recorded=None
    )
    output: str | None = flag(None, "the directory to export to; by default under saved_models/", recorded=False)
    overwrite: bool = flag(False, "replace an export that was made with other settings", recorded=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Images:
    image_size: int | None = flag(None, "stretch all images to a square of this many pixels", count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    target: str | None = flag(None, "the column to predict", metavar="COLUMN")
    ignore: Sequence[str] = flag((), "columns to leave out", nargs="+", action="extend", metavar="COLUMN")
    keep: Sequence[str] = flag(
        (),
        "columns to use although they look like identifiers",
        recorded=None,
        nargs="+",
        action="extend",
        metavar="COLUMN",
    )
    group: str | None = flag(
        None, "rows with the same value here are related, and count once", group="rows", recorded=None, metavar="COLUMN"
    )
    time: str | None = flag(
        None,
        "score on the latest rows; by default, by the first column of dates; or none",
        group="rows",
        recorded=None,
        metavar="COLUMN",
    )
    task: Literal["auto", "classify", "regress"] = flag(
        "auto", "what to do with the target", choices=("auto", "classify", "regress")
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(Run):
    """A run of the training loop. Where a default is 0, the job chooses by the data."""

    batch_size: int = flag(0, "examples per step", count)
    learning_rate: float = flag(0, "Adam's first rate, which decays to 0", positive)
    tensorboard: str | None = flag(None, "write the loss and each layer's bits there", metavar="DIR", recorded=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Noise(Training):
    """A run under a capacity."""

    steps: int = flag(0, "training steps", count)
    capacity: float | None = flag(
        None, "bits per parameter, or inf for a plain network; learned by default", bits, group="bits"
    )
    total_capacity: float | None = flag(None, "bits for the whole model", positive, group="bits")
    prior: str | None = flag(None, "such as capped, gaussian or improper; only capped makes the bits a guarantee")
    prior_scale: float | None = flag(None, "one standard deviation for the prior of all weights", positive)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Supervised(Noise):
    draws: int = flag(
        8, "export the average of this many draws if it beats the mean weights on validation data; 0 for never", whole
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class VaeSettings(Images, Noise):
    steps: int = 1500
    batch_size: int = 100
    learning_rate: float = 4e-3
    beta: float | None = flag(None, "the weight of the latent's KL (default: 1)", positive, "latent")
    latent_bits: float | None = flag(None, "bits per latent, on average and below 0.685: sets beta", positive, "latent")
    latent_cap: float | None = flag(None, "bits per latent as a hard cap, by tanh and noise", positive, "latent")
    latents: int = flag(2, "latent dimensions", count)
    depth: int = flag(3, "dense layers in each half", count)
    width: int = flag(160, "units per hidden layer", count)
    likelihood: str | None = flag(
        None, "default: bernoulli for grey images, else gaussian", choices=("bernoulli", "gaussian")
    )
    importance_samples: int = flag(32, "latents per image for the log-likelihood", count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvnetSettings(Images, Supervised):
    width: int = flag(0, "channels per convolution", count)
    mixed_precision: bool = flag(False, "train in bfloat16, which recent chips do faster")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSettings(Columns, Supervised):
    data: str = flag(REQUIRED, "a CSV, Excel or Parquet file with a header", metavar="FILE", recorded=False)
    target: str = flag(REQUIRED, "the column to predict", metavar="COLUMN")
    draws: int = 16
    width: int = flag(0, "units per hidden layer (default: 64, or 128 with --size)", count)
    hidden_layers: int = flag(2, "how many hidden layers", whole)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransferSettings(Supervised):
    """A head on a pretrained backbone."""

    backbone: str = ""
    draws: int = 16
    tune_steps: int | None = flag(
        None, "steps of fine-tuning to try, or 0; by default 3 passes, if the head leaves errors to mend", whole
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImagesSettings(TransferSettings):
    data: str = flag(REQUIRED, "a folder with a subfolder for each class, an .npz file or a TFDS name", recorded=False)
    backbone: str = flag("hf://facebook/dinov2-small", f"{_BACKBONE} (default: DINOv2-small)")
    image_size: int | None = flag(None, "the side at which the backbone sees them (default: 224)", count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSettings(TransferSettings):
    data: str = flag(REQUIRED, "a CSV, Excel or Parquet file with a header", metavar="FILE", recorded=False)
    target: str = flag(REQUIRED, "the column of classes", metavar="COLUMN")
    text: str | None = flag(None, "the column of texts; by default the one with the most words", metavar="COLUMN")
    group: str | None = flag(None, "rows with the same value here are related, and count once", metavar="COLUMN")
    backbone: str = flag("hf://sentence-transformers/all-MiniLM-L6-v2", f"{_BACKBONE} (default: MiniLM)")
    tokens: int | None = flag(None, "the most tokens of a text; by default enough for 99 in 100, up to 256", count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CertifySettings(Columns, Images, Training):
    data: str = flag("mnist", f"{_IMAGES}; or with --target a table", recorded=False)
    steps: int | None = flag(None, "training steps of each stage, in place of --epochs", count)
    batch_size: int = 128
    learning_rate: float = 2e-3
    model: str = flag("dense", "the network; tiny suits a code", choices=("dense", "convnet", "tiny"))
    widths: Sequence[int] | None = flag(
        None, "hidden units (default: 256 256), or channels (default: 32; for tiny, 8 16 16)", count, nargs="+"
    )
    prior: str | None = flag(
        None, "the route: held-out rows, or a code; by default the better", choices=("learned", "data_free")
    )
    prior_share: float = flag(0.7, "the share of the examples to train on, where the rest is held out", probability)
    epochs: int = flag(30, "passes over the data", count)
    delta: float = flag(0.05, "the chance that the examples mislead", probability)
    attempts: int = flag(1, "the number of runs of which you may pick the best", count)
    delta_draws: float = flag(0, "is added to --delta", probability)
    draws: int | None = flag(None, "is unused, since a fixed model needs no draws", count, recorded=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PruneSettings(Columns, Images, Run):
    data: str | None = flag(None, f"{_IMAGES}; or with --target a table", recorded=False)
    widths: Sequence[int] = flag(
        (), "units per layer (default: 300 100; 32 64 for a convnet; 32 32 for a table)", **_SIZES
    )
    true_widths: Sequence[int] = flag((), "how many of them the true network uses", **_SIZES)
    bias: bool = flag(False, "count biases in λ and α")
    activation: str | None = flag(None, "(default: relu for images, tanh for a table)", choices=("tanh", "relu"))
    convnet: bool = flag(False, "for images, make each hidden layer a 3x3 convolution with stride 2")
    steps: int | None = flag(None, "training steps after each removal (default: 2000, or 300 for a convnet)", count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """These come beside the settings of the job that is tuned."""

    min_bits: float = flag(0.05, "the search's lower end", positive)
    max_bits: float = flag(4.0, "the search's upper end", positive)
    prior_scales: Sequence[float] | None = flag(
        None, "search the prior scale too", positive, nargs=2, metavar=("LOW", "HIGH")
    )
    trials: int = flag(8, "how many models to train", count)
    tuner: str = flag("bayesian", "how to choose the next trial", choices=("bayesian", "random"))
    directory: str = flag("runs/tune", "where the trials are kept; all machines of a search share it", recorded=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VaeSearchSettings(SearchSettings):
    min_bits: float = 0.25
    max_bits: float = 8.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictSettings:
    export: str = flag(REQUIRED, "a directory that a training command wrote, or its .nib file", positional=True)
    input: str = flag(REQUIRED, "a table, or an image, a folder of images or an .npz file", positional=True)
    output: str = flag("predictions.csv", "the CSV file to write")
    overwrite: bool = flag(False, "replace a file that holds something other than predictions")
    backbone: str | None = flag(None, "for a .nib file that is a patch: its base, unless that is the default one")
    coverage: float | None = flag(None, "how often the sets or intervals hold the truth (default: 0.9)", probability)
    draws: int = flag(32, "draws of the weights behind the uncertainty", count)
    seed: int = flag(0, "fixes the draws (default: 0)", whole)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditSettings:
    export: str = flag(REQUIRED, "a directory that a training command wrote", positional=True)
    data: str = flag(REQUIRED, "the data that the command was given")
    test_only: bool = flag(False, "check the bound from the test examples alone, for which the data needs no others")


def reading(settings: Any, **changes: Any) -> dict[str, Any]:
    """Returns the settings that a reader takes, for a table or for images."""
    own = [field.name for field in dataclasses.fields(Columns)] if getattr(settings, "target", None) else ["image_size"]
    return {name: getattr(settings, name) for name in (*own, "train_size", "seed", "independent")} | changes
