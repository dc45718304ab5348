"""The fine-tune, on a tiny untied model in shards that Transformers has saved."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_identical

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    import finetune

    return finetune


@pytest.fixture
def options(tmp_path):
    """Twenty rows to train on, of many lengths. A window of six leaves two for an epoch's end."""
    lines = (json.dumps({"text": "to be or not to be "[n % 5 :][: 8 + n % 9]}) for n in range(28))
    (tmp_path / "text.jsonl").write_text("\r\n".join(lines) + "\r\n\r\n", encoding="utf-8-sig")
    given = [f"--model={DATA / 'tiny_llama'}", f"--text={tmp_path / 'text.jsonl'}", "--tokens=16"]
    return [*given, f"--output={tmp_path / 'out'}", "--learning-rate=1e-3", "--steps=10"]


def weights_in(finetune, folder):
    model = finetune.Llama(json.loads((folder / "config.json").read_bytes()))
    return model, finetune.hf_checkpoint.load(folder, model.shapes(jnp.bfloat16))


def test_the_model_gives_the_loss_that_transformers_did(finetune, tmp_path):
    recorded = pickle.loads((DATA / "pytorch.pickle").read_bytes())["llama"]
    model, params = weights_in(finetune, DATA / "tiny_llama")
    loss = jax.jit(lambda p, t: model.loss(p, t, t >= 0, jnp.float32))(params, recorded["tokens"])
    np.testing.assert_allclose(loss, recorded["loss"], rtol=1e-6)
    finetune.hf_checkpoint.save(params, DATA / "tiny_llama", tmp_path)
    assert_identical(weights_in(finetune, tmp_path)[1], params)
    theirs, ours = (
        json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]
        for folder in (DATA / "tiny_llama", tmp_path)
    )
    assert ours.keys() == theirs.keys()


@pytest.mark.wide
def test_from_the_host_it_learns_as_optax_does_and_resumes(
    finetune, options, tmp_path, monkeypatch
):
    options += ["--weights-on-host", "--batch=2", "--accumulate=3", "--save-every=5"]
    save = finetune.ocp.CheckpointManager.save

    def keeping_a_copy(manager, step, **given):
        if step == 10 and not (tmp_path / "broken").exists():
            shutil.copytree(tmp_path / "out", tmp_path / "broken")
        return save(manager, step, **given)

    monkeypatch.setattr(finetune.ocp.CheckpointManager, "save", keeping_a_copy)
    ours, theirs = finetune.run(finetune.parse([*options, "--compare"]))
    assert theirs.after < 0.7 * theirs.before
    assert ours.after == pytest.approx(theirs.after, rel=0.01)

    (resumed,) = finetune.run(finetune.parse([*options, f"--output={tmp_path / 'broken'}"]))
    assert resumed.losses == ours.losses[5:]
    assert_identical(*(weights_in(finetune, tmp_path / name)[1] for name in ("broken", "out")))
    with pytest.raises(SystemExit, match="'batch': '2'"):
        finetune.main([*options, "--batch=1"])


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"text": "Too short."}', "makes 1 rows"), ('{"text": "a"}\n{"prompt": "b"}', "Line 2 of")],
)
def test_bad_text_is_refused(finetune, options, tmp_path, text, message):
    (tmp_path / "text.jsonl").write_text(text)
    with pytest.raises(SystemExit, match=message):
        finetune.main(options)


def test_it_overwrites_no_other_folder(finetune, options, tmp_path):
    with pytest.raises(SystemExit, match="holds other files"):
        finetune.main([*options, f"--output={tmp_path}"])
