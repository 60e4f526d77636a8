"""Small cohorts of imported features, and editing manifests."""

import csv

import h5py
import numpy as np

TILE = 100
MPP = 2.0


def write_feature_cohort(folder, slides=24, seed=0, scale=1, values=16):
    """Tiles come from six clusters; a square of a seventh is the lesion of every second slide.

    A slide has about 143 × `scale`² tiles.
    """
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(7, values))
    shape = 12 * scale, 14 * scale
    rows = []
    for number in range(slides):
        name, positive = f"s{number:02d}", number % 2 == 1
        tissue, lesion = rng.random(shape) < 0.85, np.zeros(shape, bool)
        if positive:
            top, left, side = (scale * rng.integers(*ends) for ends in ([7], [9], [3, 6]))
            lesion[top : top + side, left : left + side] = True
            write_box(folder / f"{name}.xml", left * TILE, top * TILE, side * TILE)
        kinds = np.where(lesion[tissue], 6, rng.integers(6, size=tissue.sum()))
        features = centres[kinds] + rng.normal(scale=1.6, size=(len(kinds), values))
        coords = np.argwhere(tissue)[:, ::-1] * TILE
        write_features(folder / f"{name}.h5", features, coords, scale)
        rows.append(
            {
                "slide_id": name,
                "features": str(folder / f"{name}.h5"),
                "label": "tumor" if positive else "normal",
                "split": ("train", "train", "val", "test")[number // 2 % 4],
                "annotation": str(folder / f"{name}.xml") if positive else "",
                "mpp": MPP,
            }
        )
    return write_rows(folder / "manifest.csv", rows)


def write_features(path, features, coords, scale=1):
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = features.astype(np.float32), coords
        file["coords"].attrs.update(
            patch_size=TILE,
            patch_size_level0=TILE,
            overlap=0,
            level0_width=1400 * scale,
            level0_height=1200 * scale,
        )


def write_box(path, x, y, side):
    corners = [(x, y), (x + side, y), (x + side, y + side), (x, y + side)]
    points = "".join(
        f'<Coordinate Order="{n}" X="{a}" Y="{b}"/>' for n, (a, b) in enumerate(corners)
    )
    path.write_text(
        '<ASAP_Annotations><Annotations><Annotation Type="Polygon" PartOfGroup="_0">'
        f"<Coordinates>{points}</Coordinates></Annotation></Annotations></ASAP_Annotations>"
    )


def read_rows(manifest):
    """The rows, with absolute paths, so that they can be edited and written elsewhere."""
    with manifest.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        for column in {"slide", "features", "annotation"} & row.keys():
            row[column] = row[column] and str(manifest.parent / row[column])
    return rows


def write_rows(manifest, rows):
    with manifest.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return manifest
