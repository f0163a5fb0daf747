"""keras-hub's tasks and backbones convert whole, keep their answers, and never repeat their base in a file."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny
from support import as_numpy, normal
from tiny import hub

import nib_tfp
from nib_tfp.graph import structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.noisy import noisy_weights


@pytest.mark.parametrize(("make", "x"), [(tiny.bert, list(tiny.texts(20)[0])), (tiny.resnet, tiny.images(20)[0])])
def test_a_task_keeps_its_preprocessor_and_gets_its_class_back(make, x, tmp_path):
    task = make()
    tiny.trained(task.layers[-1])
    expected = task.predict(x, verbose=0)
    nib_tfp.bottleneck(task, pretrained=True).save(tmp_path / "noisy.keras")
    noisy = keras.saving.load_model(tmp_path / "noisy.keras")
    stock = nib_tfp.strip(noisy)
    assert type(stock) is type(task) and type(noisy.preprocessor) is type(task.preprocessor)
    for model in (noisy, stock):
        np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-4)
    np.testing.assert_allclose(noisy(tf.constant(x)), expected, atol=1e-4)
    assert nib_tfp.predict(noisy, x, 2).kind == "logits"
    labels = expected.argmax(1)
    assert nib_tfp.certify(task, x, labels, held_out=True, independent=True).errors == 0


def test_lora_trains_under_noise_saves_and_becomes_a_patch(tmp_path):
    (x, y), task = tiny.texts(200), tiny.bert()
    task.backbone.enable_lora(2)
    task.compile(keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    noisy = nib_tfp.bottleneck(task, pretrained=True)
    assert sum(weight.size for weight in noisy_weights(noisy)) == sum(np.prod(w.shape) for w in task.trainable_weights)
    noisy.fit(x, y, epochs=3, validation_split=0.2, verbose=0)
    assert all(weight.power > 0 for weight in noisy_weights(noisy) if "lora" in weight.name)
    nib_tfp.export(noisy, tmp_path / "out")
    loaded, expected = nib_tfp.load(tmp_path / "out"), noisy.predict(x, verbose=0)
    np.testing.assert_allclose(loaded.predict(x, verbose=0), expected, atol=1e-4)
    assert len(loaded.trainable_weights) == len(noisy.trainable_weights) and nib_tfp.predict(loaded, x, 2).sets().any()
    served = tf.saved_model.load(str(tmp_path / "out"))
    for stock in (keras.models.load_model(tmp_path / "out"), served.serve):
        assert np.array_equal(np.argmax(stock(tf.constant(x)), 1), expected.argmax(1))

    (patch := nib_tfp.compress(noisy, size=600, pretrained=True)).save(tmp_path / "patch.nib")
    decoded = nib_tfp.decompress(tmp_path / "patch.nib", like=task)
    assert np.mean(decoded.predict(x, verbose=0).argmax(1) == expected.argmax(1)) > 0.9
    with pytest.raises(ValueError, match=f"from a base: '{task.backbone.name}'"):
        nib_tfp.decompress(tmp_path / "patch.nib")
    certificate = nib_tfp.certify(patch, x, y, independent=True)
    assert "base never saw these examples" in str(certificate) and 0.9 < certificate.bits / (8 * len(patch.data)) < 1.1


def test_each_tensor_of_a_deep_backbone_gets_noise_that_suits_it():
    backbone, x = tiny.dino(layers=12), {"images": normal(8, 16, 16, 3)}
    backbone.embeddings.cls_token.assign(1e-3 * normal(1, 1, 32))
    noisy = nib_tfp.bottleneck(tiny.with_head(backbone))
    assert not any(layer.options.warmup_steps for layer in structure.find(noisy, Noisy))
    for weight in noisy_weights(noisy):
        if weight.origin and weight.variable.name not in ("bias", "beta"):
            assert weight.spread < 0.08 * np.sqrt(np.mean(as_numpy(weight.variable) ** 2)), weight.name
    drawn = nib_tfp.strip(noisy, draws=1).get_layer(backbone.name)
    assert type(drawn) is type(backbone) and np.std(drawn(x) - backbone(x)) < 0.1 * np.std(backbone(x))
    lines = str(nib_tfp.report(noisy)).splitlines()
    assert len(lines) < 20 and any("(12)" in line for line in lines)


def test_an_export_does_not_repeat_frozen_weights(tmp_path):
    task, x = tiny.resnet(width=256), tiny.images(4)[0].astype("float32")
    task.backbone.trainable = False
    nib_tfp.export(noisy := nib_tfp.bottleneck(task), tmp_path / "out", draws=4)
    size = sum(file.stat().st_size for file in (tmp_path / "out").rglob("*") if file.is_file())
    assert size < 2.2 * 4 * task.count_params()  # Once for Keras, and once for the SavedModel.
    assert (
        nib_tfp.read_card(tmp_path / "out")["format_version"] == 2 and len(str(nib_tfp.report(noisy)).splitlines()) < 15
    )
    loaded, stock = nib_tfp.load(tmp_path / "out"), keras.models.load_model(tmp_path / "out")
    np.testing.assert_allclose(loaded(x), noisy.predict(x, verbose=0), atol=1e-5)
    assert len(loaded.trainable_weights) == len(noisy.trainable_weights)
    served = tf.saved_model.load(str(tmp_path / "out"))
    np.testing.assert_allclose(stock(x), served.serve(x), atol=1e-5)


def test_a_task_that_makes_its_own_targets_is_refused_with_the_remedy():
    bert = tiny.bert()
    task = hub.models.BertMaskedLM(bert.backbone, hub.models.BertMaskedLMPreprocessor(bert.preprocessor.tokenizer, 8))
    with pytest.raises(ValueError, match="preprocessor = None"):
        nib_tfp.bottleneck(task)
