"""Working out the bounds on a card again, from the export's files and the data."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

import nib_tfp
from nib_tfp import batches
from nib_tfp.batches import Examples
from nib_tfp.bounds import routes, training
from nib_tfp.bounds.fixed import Claim
from nib_tfp.coding import code
from nib_tfp.storage import cards
from nib_tfp.storage.exports import CODE_FILE, load_stock
from nib_tfp.tables import columns
from train.data.dataset import Data
from train.data.images import load_images
from train.data.tables import load_table
from train.jobs import bounds, rare, transfer
from train.jobs.certified import CertifyJob
from train.jobs.settings import AuditSettings, CertifySettings, reading
from train.jobs.supervised import run_model


def audit(request: AuditSettings) -> None:
    """Prints each claim that holds, and raises an error at the first that does not."""
    folder = Path(request.export).expanduser()
    card = nib_tfp.read_card(folder)
    try:
        _check(folder, card, request)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The card of {folder} lacks what an audit needs ({error}). Restore it, or train again."
        ) from None


def _check(folder: Path, card: dict[str, Any], request: AuditSettings) -> None:
    if not card.get("bound") or card["bound"]["error_bound"] is None:
        raise ValueError(f"The card of {folder} claims no bound for its model, so there is nothing to audit.")
    for name in card["files"]:
        cards.verify(folder, card, name)
    # The flags of this command include all that the readers of the others take.
    known = {name: value for name, value in card["settings"].items() if name in CertifySettings.__dataclass_fields__}
    settings = CertifySettings(data=request.data, **known)
    job = transfer.job_of(card, request.data) if "backbone" in card else None
    _require_data(data := job.data if job else _load(settings, card, request.test_only), card, request)
    columns.attach(stock := load_stock(folder), card.get("columns"))
    inputs = job.raw(data.test) if job else data.test.x
    inputs = columns.to_inputs(inputs, columns.of(stock)) if "columns" in card else inputs
    outputs = run_model(stock, inputs)
    if "code" in card:
        decoded = nib_tfp.decompress(folder / CODE_FILE, stock if "backbone" in card else None)
        _require_same(run_model(decoded, inputs), outputs, CODE_FILE)
        if not all(map(np.array_equal, decoded.get_weights(), stock.get_weights())):
            raise ValueError(f"{CODE_FILE} does not decode to the exported weights.")
        if rare.threshold_in(decoded) != card.get("threshold"):
            raise ValueError(f"The card's threshold is not the one in {CODE_FILE}.")
        print(f"Confirmed: the exported model is decoded from {len(code.read(folder / CODE_FILE)[1]):,} bytes.")
    _compare(card["bound"], bounds.from_test(outputs, data, rare.rule_on(card)))
    if "certificate" in card and not request.test_only:
        _compare(
            card["certificate"],
            _certificate(CertifyJob(settings, data), stock, folder / CODE_FILE if "code" in card else None),
        )


def _load(settings: CertifySettings, card: dict[str, Any], test_only: bool) -> Data:
    is_whole = card["command"] == "certify" or (test_only and not settings.target)
    options = reading(settings, train_size=None if is_whole else settings.train_size)
    if settings.target:
        return load_table(settings.data, **options)
    return load_images(settings.data, labelled=True, **options)


def _require_data(data: Data, card: dict[str, Any], request: AuditSettings) -> None:
    if data.test_fingerprint != card["bound"]["rows"]:
        raise ValueError(
            f"{request.data} does not have the test examples on the card. Pass the data that was trained on."
        )
    if data.fingerprint != card["data"]["fingerprint"] and not request.test_only:
        raise ValueError(f"{request.data} has other training examples than the card. Pass those, or --test-only.")


def _certificate(job: CertifyJob, stock: keras.Model, file: Path | None) -> dict[str, Any]:
    """Trusts the export for its weights alone: they go into an architecture that the command builds anew."""
    settings, network, y = job.settings, job.plain(), np.asarray(job.examples.y)
    attempts = settings.attempts * (1 if settings.prior or settings.size else 2)
    claim = Claim(settings.delta + settings.delta_draws, attempts, independent=settings.independent)
    if file:
        own = nib_tfp.Code(code.read(file)[1], network)
        network, certificate = own.model, routes.for_code(own, Examples(job.x, y), claim)
    else:
        network.set_weights(stock.get_weights())
        split = training.Split.of(job.x, settings.prior_share, settings.seed, settings.independent)
        certificate = split.certify(network, job.x, y, claim)
    first = slice(10_000)
    exported = run_model(stock, batches.rows(job.inputs(job.examples), first))
    _require_same(run_model(network, job.x[first]), exported, "The command's own architecture with these weights")
    return bounds.stated(certificate)


def _require_same(outputs: np.ndarray, exported: np.ndarray, what: str) -> None:
    if outputs.shape != exported.shape or not np.allclose(outputs, exported, atol=1e-4):
        raise ValueError(f"{what} does not answer as the exported model does.")


def _compare(claimed: dict[str, Any], found: dict[str, Any]) -> None:
    """A card may claim less than holds. Its sentence must say what its figures do."""
    if found["error_bound"] is None:
        raise ValueError(f"The card claims more than holds. {found['statement']}")
    names = [field.name for field in dataclasses.fields(nib_tfp.ModelCertificate)]
    own = nib_tfp.ModelCertificate(**{name: claimed[name] for name in names if name in claimed})
    least = found["error_bound"] * (1 - 1e-9)
    is_true = (
        min(claimed["error_bound"], own.error_bound) >= least
        and max(claimed["confidence"], own.confidence) <= found["confidence"]
    )
    if not (is_true and claimed["statement"].startswith(str(own).splitlines()[0])):
        raise ValueError(
            f"The card claims more than holds. It has error_bound {claimed['error_bound']:.4g} and confidence "
            f"{claimed['confidence']:g}, and says: {claimed['statement']} The audit finds: {found['statement']}"
        )
    print("Confirmed:", " ".join(claimed["statement"].splitlines()))
