"""A slide on its way into the store: parts written by any worker, then committed as one file."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from raysod.files import atomic, digest, file_stem
from raysod.storage.paths import remove
from raysod.store.features import ROW_GROUP, FeatureSet, StoredSlide


@dataclass(frozen=True)
class Staging:
    features: FeatureSet
    slide: StoredSlide
    parts: int

    @cached_property
    def folder(self) -> Path:
        # Parts of another version of the slide, or of another cut of it, are never picked up.
        source = self.slide.source
        key = digest([source.version, source.options, self.slide.tiles, self.parts])
        return self.features.staging / f"{file_stem(self.slide.slide_id)}.{key}"

    def missing(self) -> list[int]:
        written = {path.name for path in self.folder.glob("*.arrow")}
        return [part for part in range(self.parts) if f"{part}.arrow" not in written]

    def add(self, part: int, table: pa.Table) -> None:
        """Write a part, and commit the slide if it was the last. Doing either twice is harmless."""
        if self.committed():
            return
        if self.parts == 1:
            self.features.write(self.slide, [table])
            return
        try:
            with (
                atomic(self.folder / f"{part}.arrow") as scratch,
                pa.ipc.new_file(scratch, table.schema) as writer,
            ):
                writer.write_table(table)
            if not self.missing():
                self.commit()
        except FileNotFoundError:
            # Another worker finished at the same moment, and has cleared the parts away.
            if not self.committed():
                raise

    def committed(self) -> bool:
        return self.features.describe(self.slide.slide_id) == self.slide

    def commit(self) -> None:
        self.features.write(self.slide, self._row_groups())
        remove(self.folder)

    def _row_groups(self) -> Iterator[pa.Table]:
        step = max(1, ROW_GROUP * self.parts // self.slide.tiles - 1)
        for first in range(0, self.parts, step):
            parts = range(first, min(first + step, self.parts))
            yield pa.concat_tables(
                pa.ipc.open_file((self.folder / f"{part}.arrow").read_bytes()).read_all()
                for part in parts
            )
