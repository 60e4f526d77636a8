"""Bags of unequal size, packed in one array that may be a file larger than memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raysod.config.mil import BagKind
from raysod.errors import InputError
from raysod.files import atomic, read_json, write_json
from raysod.metrics.outliers import NO_FILTER, OutlierFilter
from raysod.storage.cache import copied
from raysod.storage.paths import as_path

UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class Bags:
    """Bag i is `instances[spans[i, 0] : spans[i, 1]]`, and its class is `classes[labels[i]]`.

    Of two classes the second is the positive one. A bag with no label has `UNLABELLED`.
    """

    instances: NDArray[np.float32]
    spans: NDArray[np.int64]
    labels: NDArray[np.int64]
    ids: tuple[str, ...]
    classes: tuple[str, ...]
    kind: BagKind
    patients: tuple[str, ...]
    """Each bag's patient; by default the bag's own id."""
    outlier_filter: OutlierFilter = NO_FILTER
    outlier_ids: frozenset[str] = frozenset()
    """The bags to which indexing applies `outlier_filter`. The others have no outliers."""

    @classmethod
    def of(
        cls,
        arrays: Sequence[ArrayLike],
        labels: ArrayLike,
        classes: Sequence[str] = ("0", "1"),
        ids: Sequence[str] | None = None,
        kind: BagKind = "table",
        patients: Sequence[str] | None = None,
    ) -> Self:
        """Bags in memory, from one array (instances, features) and one class index for each."""
        names = tuple(map(str, range(len(arrays)) if ids is None else ids))
        classes, patients = tuple(map(str, classes)), _resolve_patients(patients, names)
        indices = _class_indices(labels, len(names), classes)
        checked = list(_checked(arrays, names))
        spans = _spans([len(bag) for bag in checked])
        return cls(np.concatenate(checked), spans, indices, names, classes, kind, patients)

    @classmethod
    def write(
        cls,
        folder: Path | str,
        arrays: Iterable[ArrayLike],
        labels: ArrayLike,
        classes: Sequence[str],
        ids: Sequence[str],
        kind: BagKind,
        patients: Sequence[str] | None = None,
    ) -> Self:
        """Like `of`, but on disk, holding one bag in memory at a time."""
        folder, ids, classes = as_path(folder), tuple(map(str, ids)), tuple(map(str, classes))
        patients = _resolve_patients(patients, ids)
        indices, sizes = _class_indices(labels, len(ids), classes), []
        with atomic(folder / "instances.f32") as scratch, scratch.open("wb") as file:
            for bag in _checked(arrays, ids):
                file.write(bag.data)
                sizes.append(len(bag))
        index = {"sizes": sizes, "shape": bag.shape[1:], "labels": indices.tolist()}
        names = {"ids": ids, "classes": classes, "kind": kind, "patients": patients}
        write_json(folder / "bags.json", index | names)
        return cls.open(folder)

    @staticmethod
    def written(folder: Path) -> bool:
        return (folder / "bags.json").exists()

    @classmethod
    def open(cls, folder: Path | str) -> Self:
        """Map what `write` wrote. The system keeps as much of it in memory as there is room for."""
        bags = cls.outline(folder := as_path(folder))
        with copied(folder, [folder / "instances.f32"]) as here:
            mapped = np.memmap(here / "instances.f32", np.float32, "r", shape=bags.instances.shape)
        return replace(bags, instances=np.asarray(mapped))

    @classmethod
    def outline(cls, folder: Path) -> Self:
        """Their sizes, labels and names, with zeros for instances: none is read."""
        index = read_json(folder / "bags.json")
        return cls(
            np.broadcast_to(np.float32(0), (sum(index["sizes"]), *index["shape"])),
            _spans(index["sizes"]),
            np.array(index["labels"]),
            tuple(index["ids"]),
            tuple(index["classes"]),
            index["kind"],
            _resolve_patients(index.get("patients"), index["ids"]),
        )

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, bag: int) -> NDArray[np.float32]:
        start, stop = self.spans[bag]
        if self.ids[bag] in self.outlier_ids:
            return self.outlier_filter.replace_outliers(self.instances[start:stop])
        return self.instances[start:stop]

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        return (self[bag] for bag in range(len(self)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one instance."""
        return self.instances.shape[1:]

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.spans[:, 1] - self.spans[:, 0]

    def take(self, chosen: ArrayLike) -> Self:
        """Some of the bags, by position or by mask, without copying an instance."""
        chosen = np.asarray(chosen)
        rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)
        ids, patients = (tuple(names[row] for row in rows) for names in (self.ids, self.patients))
        spans, labels = self.spans[rows], self.labels[rows]
        return replace(self, spans=spans, labels=labels, ids=ids, patients=patients)

    def fit_outlier_filter(self) -> OutlierFilter:
        readers = [partial(self.__getitem__, bag) for bag in range(len(self))]
        return OutlierFilter.fit(readers, self.labels, mixed_units=self.kind == "table")

    def remove_outliers(self, outlier_filter: OutlierFilter) -> Self:
        """Drop the bags that `outlier_filter` excludes, and replace the outliers of the rest."""
        counts = [outlier_filter.count_outliers(bag) for bag in self]
        ids = frozenset(compress(self.ids, (count.outlier_count for count in counts)))
        filtered = replace(self, outlier_filter=outlier_filter, outlier_ids=ids)
        return filtered.take([not count.is_excluded for count in counts])

    def moments(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Each feature's mean and standard deviation; all the pixels of images share theirs."""
        origin = self[0][0].astype(np.float64)
        total, squares = np.zeros(self.shape), np.zeros(self.shape)
        for bag in self:
            # About a real instance, so that a large offset does not swamp a small spread.
            shifted = bag - origin
            total += shifted.sum(0)
            squares += np.einsum("i...,i...->...", shifted, shifted)
        count = self.sizes.sum()
        mean, variance = origin + total / count, squares / count - (total / count) ** 2
        if self.kind == "images":
            variance[:] = variance.mean() + mean.var()
            mean[:] = mean.mean()
        deviation = np.sqrt(variance.clip(0)).astype(np.float32)
        return mean.astype(np.float32), np.where(deviation > 0, deviation, np.float32(1))


def _spans(sizes: Sequence[int]) -> NDArray[np.int64]:
    stops = np.cumsum(sizes)
    return np.stack([stops - sizes, stops], 1)


def _resolve_patients(patients: Sequence[str] | None, ids: Sequence[str]) -> tuple[str, ...]:
    if patients is not None and len(patients) != len(ids):
        raise InputError(f"expected {len(ids)} patients, one a bag; got {len(patients)}")
    return tuple(map(str, ids if patients is None else patients))


def _class_indices(labels: ArrayLike, count: int, classes: Sequence[str]) -> NDArray[np.int64]:
    indices = np.asarray(labels)
    if not count:
        raise InputError("there are no bags")
    if indices.shape != (count,) or not np.isin(indices, range(UNLABELLED, len(classes))).all():
        raise InputError(f"give each of the {count} bags one label, an index into {list(classes)}")
    return indices.astype(np.int64)


def _checked(arrays: Iterable[ArrayLike], ids: Sequence[str]) -> Iterator[NDArray[np.float32]]:
    shape = None
    for name, array in zip(ids, arrays, strict=True):
        bag = np.ascontiguousarray(array, dtype=np.float32)
        shape = shape or bag.shape[1:]
        if bag.ndim not in (2, 3) or not bag.size:
            raise InputError(f"bag {name} has shape {bag.shape}; give (instances, features)")
        if bag.shape[1:] != shape:
            raise InputError(f"bag {name} has instances of shape {bag.shape[1:]}, not {shape}")
        if not np.isfinite(bag).all():
            raise InputError(f"bag {name} holds a value that is not a finite number")
        yield bag
