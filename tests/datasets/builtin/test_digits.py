import bz2

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.io import savemat
from torchvision.datasets import USPS

from oodbench.core.errors import UserError
from oodbench.networks.digits import DigitsCNN
from oodbench.reports import Report
from tests.helpers import dataset, run_here, tiny_sweep


def write_mnist(root, part, count, seed):
    random = np.random.default_rng(seed)
    images, digits = random.integers(0, 256, (count, 28, 28), np.uint8), random.integers(0, 10, count, np.uint8)
    (root / "MNIST").mkdir(exist_ok=True)
    for name, array in ((f"{part}-images-idx3-ubyte", images), (f"{part}-labels-idx1-ubyte", digits)):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes()
        (root / "MNIST" / name).write_bytes(header + array.tobytes())
    return images, digits


@pytest.fixture
def test_digits(tmp_path):
    """MNIST's test digits, and an MNIST-M that has the first 45 of them in a frame."""
    images, digits = write_mnist(tmp_path, "t10k", 50, seed=0)
    (tmp_path / "mnist_m/mnist_m_test").mkdir(parents=True)
    for number in range(45):
        Image.fromarray(np.pad(images[number], 2)).save(tmp_path / f"mnist_m/mnist_m_test/{number:08}.png")
    lines = "".join(f"{number:08}.png {digits[number]}\n" for number in range(45))
    (tmp_path / "mnist_m/mnist_m_test_labels.txt").write_text(lines)
    return images, digits


def pixels(domain):
    return np.stack([domain.read(image) for image in range(len(domain))])


def test_the_published_protocol(test_digits, tmp_path):
    images, digits = write_mnist(tmp_path, "train", 10_010, seed=1)
    contents = dataset("Digits", tmp_path).load(0)
    source, clean, coloured = contents.domains
    assert np.array_equal(pixels(source), np.stack([images[:10_000]] * 3, axis=3))
    assert np.array_equal(source.labels, digits[:10_000])
    assert np.array_equal(pixels(clean)[..., 0], test_digits[0])
    assert np.array_equal(coloured.labels, test_digits[1][:45])
    assert "SVHN is left out, for want of svhn/test_32x32.mat" in contents.differences
    assert not any("training digits" in text for text in contents.differences)


def test_without_the_training_digits_no_tested_digit_is_trained_on(test_digits, tmp_path):
    contents = dataset("Digits", tmp_path).load(0)
    source, clean, coloured = map(pixels, contents.domains)
    source, clean, coloured = ({image.tobytes() for image in part} for part in (source, clean, coloured[:, 2:-2, 2:-2]))
    assert (len(source), len(clean), len(coloured)) == (40, 10, 9)
    assert coloured <= clean
    assert not clean & source
    assert "the source is 40 of its test digits" in contents.differences[0]


def test_an_mnist_m_whose_digits_cannot_be_traced_is_refused(test_digits, tmp_path):
    write_mnist(tmp_path, "t10k", 50, seed=2)
    with pytest.raises(UserError, match="not in the order of MNIST's test digits"):
        dataset("Digits", tmp_path).load(0)


def test_svhn_syn_and_usps(tmp_path):
    write_mnist(tmp_path, "t10k", 10, seed=0)
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (32, 32, 3, 3), np.uint8)
    for file, labels in {"SVHN/test_32x32.mat": [10, 1, 9], "syn/synth_test_32x32.mat": [0, 1, 9]}.items():
        (tmp_path / file).parent.mkdir()
        savemat(tmp_path / file, {"X": images, "y": np.array(labels, np.uint8)[:, None]})
    (tmp_path / "usps").mkdir()
    lines = [" ".join([str(label), *(f"{k + 1}:{random.uniform(-1, 1):.6f}" for k in range(256))]) for label in (1, 10)]
    (tmp_path / "usps/usps.t.bz2").write_bytes(bz2.compress("\n".join(lines).encode()))

    domains = {domain.name: domain for domain in dataset("Digits", tmp_path).load(0).domains}
    assert list(domains) == ["MNIST", "MNIST-test", "SVHN", "USPS", "SYN"]
    for name in ("SVHN", "SYN"):
        assert domains[name].labels.tolist() == [0, 1, 9]
        assert np.array_equal(domains[name].read(2), images[..., 2])
    expected = USPS(tmp_path / "usps", train=False)
    assert domains["USPS"].labels.tolist() == expected.targets
    assert np.array_equal(pixels(domains["USPS"])[..., 1], expected.data)

    (tmp_path / "SVHN/test_32x32.mat").write_text("<html>Not found</html>")
    with pytest.raises(UserError, match=r"cannot read .*test_32x32\.mat"):
        dataset("Digits", tmp_path).load(0)


def test_the_network_is_the_customary_one():
    network, images = DigitsCNN(3), torch.rand(2, 3, 32, 32)
    weights, biases = list(network.parameters())[::2], list(network.parameters())[1::2]
    assert [weight.shape for weight in weights] == [(64, 3, 5, 5), (128, 64, 5, 5), (1024, 3200), (1024, 1024)]
    x = images
    for weight, bias in zip(weights, biases, strict=True):
        convolves = weight.ndim == 4
        x = (
            F.max_pool2d(F.conv2d(x, weight, bias).relu(), 2)
            if convolves
            else F.linear(x.flatten(1), weight, bias).relu()
        )
    torch.testing.assert_close(network(images), x)


def test_one_model_is_scored_on_every_test_domain(test_digits, tmp_path):
    run_here(
        tiny_sweep("Digits", tmp_path / "out", data_dir=str(tmp_path), steps=2, hparams={"backbone": "digits_cnn"})
    )
    assert len(list(tmp_path.glob("out/*/results.jsonl"))) == 1
    assert {"MNIST-test", "MNIST-M"} <= set(Report(tmp_path / "out").frame().test_domain)
