"""LazySlide's stores: SpatialData directories with tiles in `shapes` and features in `tables`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import shapely
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.storage.cache import copied
from raysod.storage.paths import exists, is_remote, listing
from raysod.store.foreign.contents import (
    FeatureContents,
    LazyArray,
    MissingLayout,
    TileLayout,
    parse_size,
    translate_errors,
    validate_features,
)

_GROUP_FILES = ("zarr.json", ".zattrs", ".zgroup")


def list_store_files(path: Path) -> list[Path]:
    """Return the store's files, except its images and any table that `path` does not name."""
    store, table_name = _split_table_path(path)
    directories = [store / "shapes", store / "tables" / (table_name or "")]
    files = [store / name for name in _GROUP_FILES if exists(store / name)]
    if table_name:
        files += filter(exists, (store / "tables" / name for name in _GROUP_FILES))
    while directories:
        if (directory := directories.pop()).is_dir():
            subdirectories, names = listing(directory)
            files += [directory / name for name in names if name != ".DS_Store"]
            directories += [directory / name for name in subdirectories]
    return files


@contextmanager
def open_lazyslide(path: Path, mpp: float | None) -> Iterator[FeatureContents]:
    """`path` is a store with one feature table, or `<store>/tables/<name>`."""
    import zarr

    store, table_name = _split_table_path(path)
    with (
        translate_errors("a LazySlide store"),
        copied(store, list_store_files(path) if is_remote(path) else []) as local_store,
    ):
        root = zarr.open_group(local_store, mode="r", use_consolidated=False)
        attributes: dict[str, Any] = root.attrs.asdict()
        if "tile_spec" not in attributes:
            raise SlideError("it has no attribute tile_spec, so it is not a tiled LazySlide store")
        table_name, table = _select_table(root, table_name, attributes["tile_spec"])
        matrix, tile_key = table["X"], table.attrs["region"]
        if not isinstance(matrix, zarr.Array):
            raise SlideError(f"X of its table '{table_name}' is sparse; store it as a dense array")
        features = LazyArray(matrix.shape, matrix.dtype, lambda: _read_matrix(matrix))
        validate_features(features)
        slide, tile_spec = attributes.get("slide_properties", {}), attributes["tile_spec"][tile_key]
        layout = _find_unknown_frame(root["shapes"][tile_key], slide, tile_spec) or _read_layout(
            local_store / "shapes" / tile_key / "shapes.parquet", table, tile_spec
        )
        height, width = slide.get("shape") or (None, None)
        yield FeatureContents(
            "LazySlide",
            features,
            layout,
            mpp or _parse_mpp(slide, tile_spec),
            (width, height) if width and height else None,
            table_name.removesuffix(f"_{tile_key}"),
        )


def _split_table_path(path: Path) -> tuple[Path, str | None]:
    is_table = path.parent.name == "tables" and path.suffix.lower() != ".zarr"
    return (path.parent.parent, path.name) if is_table else (path, None)


def _select_table(root: Any, name: str | None, tile_specs: dict[str, Any]) -> tuple[str, Any]:
    tables = dict(root["tables"].groups()) if "tables" in root else {}
    # Graph tables have no X, and tables of cells refer to shapes that are not tiles.
    candidates = [
        candidate
        for candidate, table in sorted(tables.items())
        if "X" in table and str(table.attrs.get("region")) in tile_specs
    ]
    if name is None:
        candidates = [each for each in candidates if not _has_named_columns(tables[each])]
    else:
        candidates = [each for each in candidates if each == name]
    if not candidates:
        raise SlideError(
            f"it has no tile features among its tables {sorted(tables)}; "
            "run LazySlide's feature_extraction and write the store"
        )
    if len(candidates) > 1:
        raise SlideError(
            f"it has several feature tables ({', '.join(candidates)}); name one in the manifest, "
            f"as in <store>.zarr/tables/{candidates[0]}"
        )
    return candidates[0], tables[candidates[0]]


def _has_named_columns(table: Any) -> bool:
    """Tables of predictions and of text similarities name their columns; features do not."""
    if "var" not in table:
        return False
    index = table["var"][table["var"].attrs["_index"]]
    if index.attrs.get("encoding-type") == "nullable-string-array":
        index = index["values"]
    return not all(str(name).isdigit() for name in index[:])


def _read_matrix(matrix: Any) -> NDArray:
    values = matrix[...]
    # Zarr returns the fill value for a missing chunk file, as an interrupted copy leaves them.
    if matrix.nchunks_initialized < matrix.nchunks:
        raise SlideError("chunk files of its table's X are missing; copy or write the store again")
    return values


def _find_unknown_frame(
    shapes: Any, slide: dict[str, Any], tile_spec: dict[str, Any]
) -> MissingLayout | None:
    for transformation in shapes.attrs.get("coordinateTransformations", []):
        if transformation["type"] != "identity":
            return MissingLayout(f"its tiles have a '{transformation['type']}' transformation")
    if slide.get("scene") or (slide.get("n_scenes") or 1) > 1:
        return MissingLayout("its coordinates are those of one scene of a slide with several")
    if tile_spec.get("stride_width") != tile_spec.get("stride_height"):
        return MissingLayout("its stride_width and stride_height differ")
    return None


def _read_layout(
    shapes_path: Path, table: Any, tile_spec: dict[str, Any]
) -> TileLayout | MissingLayout:
    shapes = pq.ParquetFile(shapes_path).read(use_threads=False)
    id_column = table.attrs["instance_key"]
    row_ids = table["obs"][id_column][:]
    if len(row_ids) != table["X"].shape[0]:
        raise SlideError(f"its table has {len(row_ids)} ids for {table['X'].shape[0]} rows of X")
    has_ids = id_column in shapes.column_names
    shape_ids = shapes[id_column].to_numpy() if has_ids else np.arange(len(shapes))
    indices = _match_rows(row_ids, shape_ids)
    polygons = shapely.from_wkb(shapes["geometry"].to_numpy())[indices]
    bounds = shapely.bounds(polygons)
    sides = bounds[:, 2:] - bounds[:, :2]
    tile_size = float(sides[0, 0])
    is_square = np.allclose(sides, tile_size) and np.allclose(shapely.area(polygons), tile_size**2)
    if tile_size < 1 or not is_square:
        return MissingLayout("its tiles are not squares of one size")
    stride, width = (parse_size(tile_spec, name) for name in ("stride_width", "width"))
    nominal_stride = tile_size * stride / width if stride and width else None
    return TileLayout(lambda: bounds[:, :2], tile_size, nominal_stride)


def _match_rows(row_ids: NDArray, shape_ids: NDArray) -> NDArray:
    """Return the index in the shapes of each row of the table."""
    index_by_id = {shape_id: index for index, shape_id in enumerate(shape_ids.tolist())}
    if len(index_by_id) == len(shape_ids) and index_by_id.keys() >= set(row_ids.tolist()):
        return np.array([index_by_id[row_id] for row_id in row_ids.tolist()])
    # Earlier versions number the rows by position, even for a subset of the tiles.
    if np.array_equal(row_ids, np.arange(len(shape_ids))):
        return row_ids
    raise SlideError(
        f"the tile ids of its table ({len(row_ids)} rows) do not match those of its shapes "
        f"({len(shape_ids)} rows); extract the features again"
    )


def _parse_mpp(slide: dict[str, Any], tile_spec: dict[str, Any]) -> float | None:
    """A `slide_mpp` that was passed to `tile_tissues` is recorded only through the tile spec."""
    slide_mpp = parse_size(slide, "mpp")
    tile_mpp, downsample = parse_size(tile_spec, "mpp"), parse_size(tile_spec, "base_downsample")
    if not (slide_mpp and tile_mpp and downsample):
        return slide_mpp
    return slide_mpp if math.isclose(tile_mpp / downsample, slide_mpp) else tile_mpp / downsample
