import gzip
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch

from raysod.errors import InputError
from raysod.mil import MilSettings, fit
from raysod.mil.network import Network
from raysod.mil.public import mnist_bags, musk
from tests.mil.builders import write_mnist, write_rows


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A local server's address, and the folder that it serves."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served = write_mnist(tmp_path / "served")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}", served
    server.shutdown()
    server.server_close()


def serve_musk(served, instances):
    (served / "74").mkdir()
    header = ["molecule_name", "conformation_name", "f1", "f2", "class"]
    rows = [[f"M-{i % 92}", f"c{i}", i, -i, f"{i % 2}.0"] for i in range(instances)]
    return write_rows(served / "74/data.csv", [header, *rows])


def test_musk_is_downloaded_once(home, tmp_path):
    url, served = home
    source = serve_musk(served, 476)
    assert musk("musk1", tmp_path / "cache", url).bags.instances.shape == (476, 2)
    source.unlink()
    assert len(musk("musk1", tmp_path / "cache", url).bags) == 92


@pytest.mark.parametrize(("name", "cause"), [("musk1", "92, 400"), ("musk2", "404")])
def test_a_bad_download_is_not_kept_and_says_where_to_put_the_file(home, tmp_path, name, cause):
    url, served = home
    serve_musk(served, 400)
    with pytest.raises(InputError, match=f"{cause}.*save it as .*cache/{name}.csv"):
        musk(name, tmp_path / "cache", url)
    assert not list((tmp_path / "cache").iterdir())


def test_mnist_bags_are_positive_when_they_hold_a_nine(home, tmp_path):
    bags, digits = mnist_bags("train", 300, 0, tmp_path / "cache", home[0])
    assert [9 in bag for bag in digits] == list(bags.labels) == [0, 1] * 150
    assert np.array_equal((bags.instances[:, :, 0].argmax(1) - 4) / 2, np.concatenate(digits))
    for label in (0, 1):
        sizes = bags.sizes[bags.labels == label]
        assert (sizes.mean(), sizes.std()) == pytest.approx((10, 2), abs=0.4)


def test_mnist_is_read_unpacked_and_refused_when_cut_short(home):
    url, folder = home
    packed = folder / "t10k-images-idx3-ubyte.gz"
    data = gzip.decompress(packed.read_bytes())
    packed.unlink()
    packed.with_suffix("").write_bytes(data)
    assert len(mnist_bags("t10k", 4, 0, folder, url)[0]) == 4
    packed.with_suffix("").write_bytes(data[:-1])
    with pytest.raises(InputError, match="not a whole IDX file"):
        mnist_bags("t10k", 4, 0, folder, url)


@pytest.mark.parametrize("csc", [False, True])
def test_attention_finds_the_nines(home, csc):
    url, folder = home
    model = fit(
        MilSettings(epochs=4, csc=csc, shift=0, dropout=0),
        mnist_bags("train", 30, 0, folder, url)[0],
    )
    bags, digits = mnist_bags("t10k", 10, 0, folder, url)
    assert all(digits[i][model.predict(bags[i]).scores.argmax()] == 9 for i in range(1, 10, 2))


def test_images_are_shifted_in_training_only():
    network = Network(MilSettings(dropout=0).resolved("images"), (28, 28), 2)
    bag = torch.rand(2, 28, 28)
    for training in (True, False):
        logits = {network.train(training)(bag).logits.item() for _ in range(10)}
        assert (len(logits) > 1) == training
