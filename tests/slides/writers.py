"""Small files in scanners' formats, which the real OpenSlide opens."""

import struct

import imagecodecs
import numpy as np
import tifffile

TILE = 128


def stored_tiles(image, tile=TILE):
    """(row, column, pixels) of each tile, padded with white."""
    padding = [(0, -image.shape[0] % tile), (0, -image.shape[1] % tile), (0, 0)]
    padded = np.pad(image, padding, constant_values=255)
    for row, col in np.ndindex(padded.shape[0] // tile, padded.shape[1] // tile):
        yield row, col, padded[row * tile : (row + 1) * tile, col * tile : (col + 1) * tile].copy()


def to_jpeg(pixels):
    return imagecodecs.jpeg8_encode(pixels, level=92, subsampling="420")


def write_tiff(path, levels, mpp=0.5, description=None, missing=(), encode=to_jpeg, **options):
    """A tiled pyramid, without the level-0 tiles whose (row, column) is in `missing`."""
    options = {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (2, 2)} | options
    if mpp:
        options |= {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        for number, image in enumerate(levels):
            tiles = (
                b"" if number == 0 and (row, col) in missing else encode(pixels)
                for row, col, pixels in stored_tiles(image)
            )
            tiff.write(
                tiles,
                shape=image.shape,
                dtype=np.uint8,
                tile=(TILE, TILE),
                subfiletype=int(number > 0),
                description=description,
                metadata=None,
                **options,
            )
    return path


def write_svs(path, levels, mpp=0.5, codec="jpeg", **options):
    """Aperio's JPEG holds RGB, with no marker to say so and the tables kept in a tag."""
    description = "Aperio Image Library v12\r\ntest" + (f"|MPP = {mpp}" if mpp else "")
    if codec == "jpeg":
        tables, _ = _aperio_jpeg(levels[0][:TILE, :TILE])
        options |= {"encode": lambda pixels: _aperio_jpeg(pixels)[1], "jpegtables": tables}
        options |= {"compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)}
    else:
        options |= {"compression": codec, "subsampling": None}
        options["encode"] = lambda pixels: imagecodecs.jpeg2k_encode(
            pixels, level=45, codecformat="j2k"
        )
    return write_tiff(path, levels, None, description, photometric="rgb", **options)


def _aperio_jpeg(pixels):
    data = imagecodecs.jpeg8_encode(pixels, level=92, colorspace="rgb", outcolorspace="rgb")
    segments, at = {}, 2
    while data[at + 1] != 0xDA:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        segments[data[at + 1]] = segments.get(data[at + 1], b"") + data[at:end]
        at = end
    frame, scan = bytearray(segments[0xC0]), bytearray(data[at:])
    frame[10:17:3] = scan[5:10:2] = b"\0\1\2"  # libjpeg would take the names R, G and B as a hint
    tables = b"\xff\xd8" + segments[0xDB] + segments[0xC4] + b"\xff\xd9"
    return tables, bytes(b"\xff\xd8" + frame + scan)


def write_philips(path, levels, mpp=0.25, missing=()):
    """Each level is half the last, and is padded to whole tiles, as in CAMELYON16."""

    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def array(name, kind, items):
        objects = "".join(f'<DataObject ObjectType="{kind}">{item}</DataObject>' for item in items)
        return attribute(name, f"<Array>{objects}</Array>")

    spacings = [
        attribute("DICOM_PIXEL_SPACING", f'"{mpp * 2**n / 1000}" "{mpp * 2**n / 1000}"')
        for n in range(len(levels))
    ]
    image = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacings[0]
    image += array("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", spacings)
    images = array("PIM_DP_SCANNED_IMAGES", "DPScannedImage", [image])
    xml = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    padded = [pad_to_tiles(level) for level in levels]
    return write_tiff(path, padded, None, xml, missing, software="Philips DP v1.0")


def pad_to_tiles(image):
    padding = [(0, -image.shape[0] % TILE), (0, -image.shape[1] % TILE), (0, 0)]
    return np.pad(image, padding, constant_values=255)


def write_scn(path, image, offset, size):
    """Leica: `image` is scanned at `offset` on a glass of `size` pixels of 0.5 µm."""
    height, width = image.shape[:2]
    nm = 500
    xml = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{size[0] * nm}" sizeY="{size[1] * nm}"><barcode>MQ==</barcode><image>
    <creationDate>2020-01-01</creationDate><device model="SCN400" version="1"/>
    <pixels><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
    <view sizeX="{width * nm}" sizeY="{height * nm}"
     offsetX="{offset[0] * nm}" offsetY="{offset[1] * nm}"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><numericalAperture>0.4</numericalAperture>
    <illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image></collection></scn>"""
    return write_tiff(path, [image], 0.5, xml)


def write_mrxs(path, image, missing=()):
    """MIRAX with two levels at 0.5 µm/px. The sides of `image` are multiples of 2 × TILE."""
    folder = path.with_suffix("")
    folder.mkdir()
    path.write_bytes(to_jpeg(image[::8, ::8].copy()))
    across, down = image.shape[1] // TILE, image.shape[0] // TILE
    ini = f"""[GENERAL]\nSLIDE_VERSION=1.9\nSLIDE_ID=test\nOBJECTIVE_MAGNIFICATION=20
        IMAGENUMBER_X={across}\nIMAGENUMBER_Y={down}\nCameraImageDivisionsPerSide=1
        [DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat
        [HIERARCHICAL]\nINDEXFILE=Index.dat\nHIER_COUNT=1\nHIER_0_NAME=Slide zoom level
        HIER_0_COUNT=2\nHIER_0_VAL_0_SECTION=LEVEL_0\nHIER_0_VAL_1_SECTION=LEVEL_1
        NONHIER_COUNT=1\nNONHIER_0_NAME=None\nNONHIER_0_COUNT=1\nNONHIER_0_VAL_0=None\n"""
    data, pages, image = b"", [], image.copy()
    for row, col in missing:
        image[row * TILE : (row + 1) * TILE, col * TILE : (col + 1) * TILE] = 255
    for level in (0, 1):
        ini += f"""[LEVEL_{level}]\nIMAGE_CONCAT_FACTOR={level}\nOVERLAP_X=0\nOVERLAP_Y=0
            MICROMETER_PER_PIXEL_X={0.5 * 2**level}\nMICROMETER_PER_PIXEL_Y={0.5 * 2**level}
            IMAGE_FORMAT=JPEG\nIMAGE_FILL_COLOR_BGR=0
            DIGITIZER_WIDTH={TILE}\nDIGITIZER_HEIGHT={TILE}\n"""
        items = []
        for row, col, pixels in stored_tiles(image[:: 2**level, :: 2**level]):
            if level or (row, col) not in missing:
                encoded = to_jpeg(pixels)
                items += [(row * across + col) << level, len(data), len(encoded), 0]
                data += encoded
        pages.append([len(items) // 4, 0, *items])
    head = b"01.02test"
    # Two roots, a pointer for each level, a list head for each, and then their pages.
    at = [len(head) + 4 * word for word in (2, 4, 6, 8, 8 + len(pages[0]))]
    words = [at[0], 0, at[1], at[2], 0, at[3], 0, at[4], *pages[0], *pages[1]]
    (folder / "Index.dat").write_bytes(head + struct.pack(f"<{len(words)}i", *words))
    (folder / "Data0000.dat").write_bytes(data)
    (folder / "Slidedat.ini").write_text("\n".join(line.strip() for line in ini.splitlines()))
    return path


def _element(tag, kind, value):
    if kind in ("US", "UL"):
        value = struct.pack("<H" if kind == "US" else "<I", value)
    elif kind == "SQ":
        value = struct.pack("<HHI", 0xFFFE, 0xE000, len(value)) + value
    elif kind != "OB":
        value = str(value).encode()
        value += (b"\0" if kind == "UI" else b" ") * (len(value) % 2)
    length = struct.pack("<xxI" if kind in ("SQ", "OB") else "<H", len(value))
    return struct.pack("<HH", tag >> 16, tag & 0xFFFF) + kind.encode() + length + value


def write_dicom(folder, levels, series="1.2.3", mpp=0.5):
    """One uncompressed file a level; returns them."""
    folder.mkdir(exist_ok=True)
    slide_class, paths = "1.2.840.10008.5.1.4.1.1.77.1.6", []
    for number, image in enumerate(levels):
        frames = [pixels.tobytes() for _, _, pixels in stored_tiles(image)]
        mm = round(mpp * levels[0].shape[1] / image.shape[1] / 1000, 9)
        spacing = _element(0x00289110, "SQ", _element(0x00280030, "DS", f"{mm}\\{mm}"))
        meta = _element(0x00020002, "UI", slide_class)
        meta += _element(0x00020010, "UI", "1.2.840.10008.1.2.1")
        body = [
            (0x00080008, "CS", "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
            (0x00080016, "UI", slide_class),
            (0x00080018, "UI", f"{series}.9.{number}"),
            (0x0020000E, "UI", series),
            (0x00209311, "CS", "TILED_FULL"),
            (0x00280002, "US", 3),
            (0x00280004, "CS", "RGB"),
            (0x00280006, "US", 0),
            (0x00280008, "IS", len(frames)),
            (0x00280010, "US", TILE),
            (0x00280011, "US", TILE),
            (0x00280100, "US", 8),
            (0x00280101, "US", 8),
            (0x00280102, "US", 7),
            (0x00280103, "US", 0),
            (0x00480006, "UL", image.shape[1]),
            (0x00480007, "UL", image.shape[0]),
            (0x52009229, "SQ", spacing),
            (0x7FE00010, "OB", b"".join(frames)),
        ]
        start = bytes(128) + b"DICM" + _element(0x00020000, "UL", len(meta)) + meta
        paths.append(folder / f"{series}-{number}.dcm")
        paths[-1].write_bytes(start + b"".join(_element(*element) for element in body))
    return paths


def damage_tile(path, index, change):
    """Replace the bytes of a level-0 tile with `change(bytes)`, of the same length."""
    with tifffile.TiffFile(path) as tiff:
        offset, count = tiff.pages[0].dataoffsets[index], tiff.pages[0].databytecounts[index]
    data = bytearray(path.read_bytes())
    data[offset : offset + count] = change(bytes(data[offset : offset + count]))
    path.write_bytes(data)


def encode_jpeg_without_jfif(pixels):
    """Return YCbCr JPEG in which only the chroma subsampling indicates the colour space."""
    data = to_jpeg(pixels)
    return data[:2] + data[4 + int.from_bytes(data[4:6]) :]


def make_linear_icc_profile():
    """Return a profile with sRGB's primaries and white point, and a gamma of 1."""
    primaries = [0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1]
    return imagecodecs.cms_profile(
        "rgb", whitepoint=[0.3127, 0.329, 1], primaries=primaries, gamma=1
    )
