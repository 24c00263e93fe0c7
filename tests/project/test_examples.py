"""The examples, run as a user would run them."""

import gzip
import re
import shutil

import numpy as np
import pytest

from tests.support.manual import as_git_url, as_wheel, installed
from tests.support.models import read_events
from tests.support.processes import ROOT, free_port, run_python


@pytest.mark.slow
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_the_installed_package_runs_the_digits_example(package, tmp_path):
    site = installed(package, tmp_path)
    assert (site / "lightning_fk" / "py.typed").exists()

    shutil.copy(ROOT / "examples" / "digits.py", tmp_path)
    script = "import digits; digits.main(); print(digits.fk.__file__)"
    output = run_python("-c", script, cwd=tmp_path, environments=[{"PYTHONPATH": str(site)}])
    assert str(site / "lightning_fk") in output
    assert "tensorboard --logdir lightning_logs" in output
    assert "Findings: none." in output
    assert "lightning_fk:" not in output  # as each of our warnings and remarks starts
    assert re.search(r"num_samples +1438 +359 +1024", output)

    curve = read_events(tmp_path / "lightning_logs" / "version_0")["scalars"]["fk_val/rkhs_norm"]
    printed = re.search(r"\nrkhs_norm +\S+ +(\S+)", output)[1]
    assert len(curve) == 20
    assert printed == f"{curve[-1].value:.4g}"


@pytest.mark.slow
def test_the_fashion_mnist_example_on_two_devices(tmp_path):
    """On made-up files in the data set's format, of lengths that two ranks do not divide."""
    random = np.random.default_rng(0)
    for split, n in (("train", 301), ("t10k", 51)):
        for kind, header, size, most in (("images-idx3", 16, 784, 256), ("labels-idx1", 8, 1, 10)):
            content = bytes(header) + random.integers(most, size=n * size, dtype=np.uint8).tobytes()
            (tmp_path / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
    example = ROOT / "examples" / "fashion_mnist.py"
    arguments = "--data", tmp_path, "--devices", 2, "--epochs", 1
    output = run_python(example, *arguments, cwd=tmp_path)
    for line in ("fk_train: 301 rows", "fk_probe: 301 rows", "fk_val/convolutions: 51 rows"):
        assert line in output


@pytest.mark.slow
def test_the_collapse_example_shows_a_collapse_and_its_cure(tmp_path):
    output = run_python(ROOT / "examples" / "collapse.py", cwd=tmp_path)
    collapsed, cured = (
        [
            float(figure)
            for figure in re.search(rf"^{name} +(\S+) +(\S+) +(\S+)%", output, re.M).groups()
        ]
        for name in ("collapsed", "cured")
    )
    assert collapsed[0] < 1e-4 < 1 < cured[0]
    assert cured[1] > 12  # of 16
    assert cured[2] > collapsed[2] + 20


@pytest.mark.slow
def test_the_plasticity_example_shows_a_run_that_stops_learning_and_its_cure(tmp_path):
    output = run_python(ROOT / "examples" / "plasticity.py", cwd=tmp_path)
    (first, last, dead), (_, cured_last, cured_dead) = (
        map(float, re.search(rf"^{name} +(\S+)% +(\S+)% +(\S+)%", output, re.M).groups())
        for name in ("plain", "cured")
    )
    assert last < first - 20
    assert cured_last > first
    assert cured_dead < 10 < 50 < dead


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_plain_loop_holds_its_rank_and_counts_each_row_once(ranks, tmp_path):
    port = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", *port) if ranks > 1 else ()
    output = run_python(*launcher, ROOT / "examples" / "plain_loop.py", cwd=tmp_path)
    assert "lightning_fk:" not in output
    rank = float(re.search(r"epoch 9: 397 rows, effective rank (\S+),", output)[1])
    curve = read_events(tmp_path / "runs" / "plain_loop")["scalars"]["fk_val/effective_rank"]
    assert curve[-1].value == pytest.approx(rank, abs=0.005)
    assert rank == pytest.approx(8, rel=0.25)


@pytest.mark.pretrained
def test_the_example_with_trl_and_lora_counts_each_real_token_once(tmp_path):
    from transformers import AutoTokenizer

    from examples import trl_lora

    run_python(trl_lora.__file__, cwd=tmp_path)
    scalars = read_events(*(tmp_path / "tuned" / "runs").iterdir())["scalars"]
    data = trl_lora.Dataset.from_dict({"text": trl_lora.docstrings()}).train_test_split(64, seed=0)
    texts = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(list(data["test"]["text"]))
    tokens = sum(min(len(ids) + 1, 32) for ids in texts["input_ids"])  # trl adds an end to each.
    assert [event.value for event in scalars["fk_val/num_samples"]] == 4 * [tokens]
    assert [event.step for event in scalars["fk_val/rkhs_norm"]] == [0, 15, 30, 45]
