import gzip

import numpy as np

from raysod.mil import Bags, MilSettings

QUICK = MilSettings(
    embedding=(32,), attention_width=16, atoms=4, layers=3, epochs=4, learning_rate=3e-3,
    dropout=0, noise=0, shift=0, members=1, patience=0,
)  # fmt: skip


def witness_bags(count=40, classes=2, seed=0, features=8, sizes=(3, 12)):
    """Noise, but in a bag of class c > 0 the first instance stands out in feature c."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    arrays = [random.normal(size=(random.integers(*sizes), features)) for _ in labels]
    for array, label in zip(arrays, labels, strict=True):
        array[0, label] += 8 * (label > 0)
    return Bags.of(arrays, labels, [str(label) for label in range(classes)])


def outputs(model, bags):
    return np.concatenate([np.concatenate(model.predict(bag)) for bag in bags])


def rows_of(bags):
    """The headerless form: label, bag, features."""
    return [
        [bags.classes[label], name, *(f"{value:.3f}" for value in instance)]
        for name, label, bag in zip(bags.ids, bags.labels, bags, strict=True)
        for instance in bag
    ]


def write_rows(path, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


def write_mnist(folder, count=200):
    """IDX files in which a digit is a bright bar, at a height that gives its value."""
    folder.mkdir(parents=True, exist_ok=True)
    digits = (np.arange(count) % 10).astype(np.uint8)
    images = np.zeros((count, 28, 28), np.uint8)
    images[np.arange(count), 4 + 2 * digits] = 255
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", digits)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return folder
