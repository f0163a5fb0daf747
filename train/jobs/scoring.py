"""Predictions for new files, in the user's own labels and units."""

from pathlib import Path
from typing import Any

import numpy as np

import nib_tfp
from nib_tfp.coding import code
from nib_tfp.storage.exports import load_stock, read_calibration
from nib_tfp.tables import columns
from nib_tfp.tables.decisions import Rule
from train.data.output import write_csv
from train.jobs import calibrating, rare, transfer
from train.jobs.settings import PredictSettings
from train.jobs.supervised import run_model

_HEADERS = (b"name,prediction", b"row,prediction", b"name,elbo")


def score_file(settings: PredictSettings) -> None:
    """Writes the predictions of the exported model, with the uncertainty of the noisy model behind it."""
    _check_output(settings)
    is_bare = Path(settings.export).expanduser().is_file()
    card = _checked(_about(settings.export) if is_bare else nib_tfp.read_card(settings.export), settings.export)
    table, x, others = _read(card, settings)
    rule, flags = rare.rule_on(card), {}
    noisy = None if is_bare else nib_tfp.load(settings.export)
    if not is_bare:
        stock = load_stock(settings.export)
    else:
        stock = nib_tfp.decompress(settings.export, transfer.base_of(card, settings.backbone))
    if "columns" in card:
        columns.attach(stock, card["columns"])
        x = columns.to_inputs(x, columns.of(stock))
        flags = {"unfamiliar": columns.unfamiliar(x, columns.of(stock))}
    if "vae" in card or isinstance(noisy, nib_tfp.VAE):
        vae: Any = nib_tfp.VAE.from_stock(stock, card["vae"]) if "vae" in card else noisy
        table["elbo"] = vae.elbo(x, weight_noise=False, samples=settings.draws, seed=settings.seed)
    else:
        if "backbone" in card and noisy is not None:
            stock, noisy, x = transfer.past_backbone(stock, noisy, x)
        outputs, shipped = run_model(stock, x), None
        _check_width(outputs, card["classes"])
        state = None if is_bare else read_calibration(Path(settings.export).expanduser(), card)
        # A calibrated regression's intervals need no draws.
        needs_draws = card["capacity"]["layers"] and (card["classes"] or not (state and state.answers))
        drawn = nib_tfp.predict(noisy, x, settings.draws, settings.seed, 128) if needs_draws else None
        if noisy is not None and state:
            shipped = calibrating.of_stock(state, noisy, outputs, x, drawn)
        table |= _classes(outputs, drawn, card["classes"], rule) if card["classes"] else {"prediction": outputs.ravel()}
        table |= _calibrated(shipped, card["classes"], settings.coverage) if shipped else {}
    table |= flags
    # A table's other columns come along, since they usually identify the rows.
    write_csv(settings.output, table | {f"input {name}" if name in table else name: others[name] for name in others})
    print(f"Wrote {len(next(iter(table.values()))):,} rows to {settings.output}")
    if far := np.sum(table.get("far_from_data", 0)):
        print(f"{far:,} of them are far from the training data, where about 1% would be ordinary. See far_from_data.")
    if odd := sum(map(bool, table.get("unfamiliar", ()))):
        print(f"{odd:,} of them have a category that the model has not learned, or a far-out number. See unfamiliar.")


def _about(path: str) -> dict[str, Any]:
    """Returns what stands for a card in a .nib file."""
    about = code.read(path)[0].get("about")
    return (about if isinstance(about, dict) else {}) | {"capacity": {"layers": []}}


def _checked(card: dict[str, Any], export: str) -> dict[str, Any]:
    """Returns the card, if it has all that scoring needs."""
    if not {"columns", "image_shape", "text_column"} & set(card):
        raise ValueError(
            f"{export} was not made by a training command, so its inputs are unknown. Use nib_tfp.load, or for a "
            ".nib file nib_tfp.decompress."
        )

    def has(holder: Any, key: str, kind: Any) -> bool:
        return isinstance(holder, dict) and key in holder and isinstance(holder[key], kind)

    inputs = next(key for key in ("columns", "image_shape", "text_column") if key in card)
    whole = {
        "classes": has(card, "classes", list | None),
        "settings": has(card, "settings", dict),
        "capacity": has(card.get("capacity"), "layers", list),
        inputs: has(card, inputs, str if inputs == "text_column" else list)
        and all(has(column, key, str) for column in card.get("columns", ()) for key in ("name", "kind", "input")),
    }
    if missing := [key for key, is_whole in whole.items() if not is_whole]:
        raise ValueError(f"The card of {export} has no valid {missing[0]!r}. Restore card.json, or export again.")
    return card


def _check_output(settings: PredictSettings) -> None:
    output = Path(settings.output).expanduser()
    if output.resolve() == Path(settings.input).expanduser().resolve():
        raise ValueError(f"{output} is the input. Pass another --output.")
    if output.is_file() and output.stat().st_size and not settings.overwrite:
        with output.open("rb") as file:
            if not file.read(32).removeprefix(b"\xef\xbb\xbf").startswith(_HEADERS):
                raise FileExistsError(f"{output} holds something other than predictions. Pass --output or --overwrite.")


def _read(card: dict[str, Any], settings: PredictSettings) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    """Returns the column that names the examples, the model's inputs, and a table's other columns."""
    if "text_column" in card:
        from train.data.tables import read_rows

        rows = read_rows(settings.input, numeric=[], categorical=[card["text_column"]])
        return {"row": rows.index.tolist()}, rows[card["text_column"]].to_numpy(object), dict(rows.items())
    if "columns" in card:
        from train.data.tables import read_rows

        numeric, categorical = (
            [c["name"] for c in card["columns"] if (c["kind"] == "number") == kind] for kind in (True, False)
        )
        units = {column["name"]: column["unit"] for column in card["columns"] if "unit" in column}
        rows = read_rows(settings.input, numeric=numeric, categorical=categorical, units=units)
        others = {name: rows[name].tolist() for name in rows if name not in numeric + categorical}
        return {"row": rows.index.tolist()}, rows, others
    from train.data.images import read_images

    names, images = read_images(
        settings.input,
        tuple(card["image_shape"]),
        resize="backbone" in card or bool(card["settings"].get("image_size")),
    )
    return {"name": names}, images, {}


def _check_width(outputs: np.ndarray, classes: list[str] | None) -> None:
    if classes and len(classes) != outputs.shape[1]:
        raise ValueError(f"The card has {len(classes)} classes for {outputs.shape[1]} outputs. Restore card.json.")
    if not classes and outputs.size != len(outputs):
        raise ValueError(f"The card has no 'classes' for the model's {outputs.shape[1]} outputs. Restore card.json.")


def _classes(
    probabilities: np.ndarray, drawn: nib_tfp.Prediction | None, classes: list[str], rule: Rule
) -> dict[str, Any]:
    chosen = rule.decide(probabilities)
    table = {"prediction": [classes[i] for i in chosen], "confidence": probabilities[np.arange(len(chosen)), chosen]}
    if drawn is not None:
        table |= {"entropy": drawn.entropy, "mutual_information": drawn.mutual_information}
    return table | {f"p({name})": probabilities[:, i] for i, name in enumerate(classes)}


def _calibrated(shipped: nib_tfp.Prediction, classes: list[str] | None, coverage: float | None) -> dict[str, Any]:
    """Returns the columns that the calibration gives. A `coverage` that the user asks for is never left out."""
    table: dict[str, Any] = {}
    if coverage or calibrating.covers(shipped):
        percent = f"{100 * (coverage := coverage or calibrating.COVERAGE):g}"
        if classes:
            table[f"set_{percent}"] = ["|".join(np.array(classes)[row]) for row in shipped.sets(coverage)]
        else:
            numbers = np.sqrt(shipped.total_variance), *shipped.interval(coverage)
            names = "std", f"lower_{percent}", f"upper_{percent}"
            table |= {name: part.ravel().astype("float32") for name, part in zip(names, numbers, strict=True)}
    if shipped.place is not None:
        table |= {"novelty": shipped.novelty.astype("float32"), "far_from_data": shipped.novelty > 1}
    return table
