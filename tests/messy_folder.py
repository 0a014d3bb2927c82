"""Save one picture in the many ways people really keep their pictures.

make(OUT) writes:

OUT/images         the folder to point a loader at
OUT/elsewhere      the target of the symlinked folder
OUT/reference      upright 8-bit RGB PNGs: what a person expects to see
OUT/expected.json  for each path under OUT/images: "image", "ignored" or "unreadable"

An "image" names its reference (relative to OUT) and the largest mean absolute
difference allowed, on a 0-255 scale. Each image must be found exactly once.

What a person expects to see:
- EXIF orientation is applied. Animations and stacks show their first frame.
- Transparent areas are composited over white.
- Integers deeper than 8 bits are scaled, never clipped: white is the top of the
  smallest depth (8, 10, 12, 14 or 16 bits) that holds the brightest pixel.
- Floats within [0, 1] are multiplied by 255. Other floats, and integers that do
  not fit 0..65535, are stretched from finite minimum to maximum. NaN is black.

The deep pictures span black to white, so a min-max stretch also matches them.
"""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw

LOSSLESS, LOSSY = 1.0, 4.0

# How the pixels are stored so that each EXIF orientation shows them upright.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def draw_picture() -> Image.Image:
    """Draw a 160x120 picture that every flip and turn visibly changes."""
    y, x = np.mgrid[:120, :160]
    picture = Image.fromarray(np.dstack([40 + x, 40 + y, 220 - x]).astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((8, 8, 55, 47), fill=(220, 30, 30))
    draw.ellipse((104, 10, 149, 55), fill=(250, 220, 40))
    draw.polygon([(10, 112), (40, 62), (84, 112)], fill=(20, 160, 60))
    draw.rectangle((96, 80, 119, 111), fill="white")
    draw.rectangle((120, 80, 151, 111), fill="black")
    return picture


def encode(picture: Image.Image, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    return buffer.getvalue()


def turned(picture: Image.Image, orientation: int, format: str, **options: Any) -> bytes:
    """Encode the picture as a camera held in this orientation would."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if orientation in STORED_AS:
        picture = picture.transpose(STORED_AS[orientation])
    return encode(picture, format, exif=exif, **options)


def with_hole(picture: Image.Image) -> tuple[Image.Image, Image.Image]:
    """Return the picture with a clear and a half-clear band, and its look on white."""
    alpha = Image.new("L", picture.size, 255)
    alpha.paste(0, (0, 0, 160, 30))
    alpha.paste(128, (0, 30, 160, 50))
    stored = picture.copy()
    stored.putalpha(alpha)
    return stored, Image.composite(picture, Image.new(picture.mode, picture.size, "white"), alpha)


def make(out: Path) -> None:
    images = out / "images"
    for folder in (images, out / "reference", out / "elsewhere"):
        folder.mkdir(parents=True)
    (images / "linked").symlink_to("../elsewhere", target_is_directory=True)
    expected: dict[str, dict[str, str | float]] = {}

    def write(name: str, data: bytes, status: str) -> None:
        (images / name).parent.mkdir(parents=True, exist_ok=True)
        (images / name).write_bytes(data)
        expected[name] = {"status": status}

    def image(name: str, data: bytes, look: str = "rgb", tolerance: float = LOSSLESS) -> None:
        write(name, data, "image")
        expected[name] |= {"reference": f"reference/{look}.png", "tolerance": tolerance}

    rgb = draw_picture()
    gray = rgb.convert("L")
    palette = rgb.quantize(255)
    rgba, rgb_on_white = with_hole(rgb)
    gray_alpha, gray_on_white = with_hole(gray)
    keyed, keyed_on_white = palette.copy(), palette.convert("RGB")
    keyed.paste(255, (0, 0, 160, 30))
    keyed.putpalette([*(palette.getpalette() or []), 0, 0, 0])
    keyed_on_white.paste("white", (0, 0, 160, 30))
    looks = {
        "rgb": rgb,
        "gray": gray,
        "palette": palette,
        "bilevel": gray.convert("1", dither=Image.Dither.NONE),
        "rgb_on_white": rgb_on_white,
        "gray_on_white": gray_on_white,
        "palette_on_white": keyed_on_white,
        "dot": rgb.crop((20, 20, 21, 21)),
        "strip": rgb.resize((4000, 20)),
    }
    for look, picture in looks.items():
        picture.convert("RGB").save(out / "reference" / f"{look}.png")

    jpeg, png = encode(rgb, "JPEG", quality=95), encode(rgb, "PNG")
    levels = np.asarray(gray) / 255
    gray16 = Image.fromarray(np.rint(levels * 65535).astype(np.uint16))
    gray12 = Image.fromarray(np.rint(levels * 4095).astype(np.uint16))
    unit = Image.fromarray(levels.astype(np.float32))
    metres = Image.fromarray(np.where(levels > 0, levels * 3000, np.nan).astype(np.float32))
    metres.putpixel((135, 95), 0.0)
    frames = {"save_all": True, "append_images": [rgb.rotate(180)]}

    image("jpeg/baseline.jpg", jpeg, "rgb", LOSSY)
    image("jpeg/progressive.jpg", encode(rgb, "JPEG", quality=95, progressive=True), "rgb", LOSSY)
    image("jpeg/cmyk.jpg", encode(rgb.convert("CMYK"), "JPEG", quality=95), "rgb", LOSSY)
    image("jpeg/gray.jpg", encode(gray, "JPEG", quality=95), "gray", LOSSY)
    for n in range(1, 9):
        image(f"exif/orientation_{n}.jpg", turned(rgb, n, "JPEG", quality=95), "rgb", LOSSY)

    image("png/rgb.png", png)
    image("png/palette.png", encode(palette, "PNG"), "palette")
    image("png/palette_clear.png", encode(keyed, "PNG", transparency=255), "palette_on_white")
    image("png/gray.png", encode(gray, "PNG"), "gray")
    image("png/gray_alpha.png", encode(gray_alpha, "PNG"), "gray_on_white")
    image("png/rgba.png", encode(rgba, "PNG"), "rgb_on_white")
    image("png/gray_16bit.png", encode(gray16, "PNG"), "gray")
    image("png/1bit.png", encode(looks["bilevel"], "PNG"), "bilevel")

    image("tiff/8bit.tif", encode(rgb, "TIFF"))
    image("tiff/16bit.tif", encode(gray16, "TIFF"), "gray")
    image("tiff/12bit_in_16.tif", encode(gray12, "TIFF"), "gray")
    image("tiff/float_0_to_1.tiff", encode(unit, "TIFF"), "gray")
    image("tiff/float_metres_with_nan.tiff", encode(metres, "TIFF"), "gray")
    image("tiff/multipage.tiff", encode(rgb, "TIFF", **frames))

    image("other/picture.webp", encode(rgb, "WEBP", quality=95), "rgb", LOSSY)
    image("other/picture.avif", encode(rgb, "AVIF", quality=95, max_threads=1), "rgb", LOSSY)
    image("other/picture.bmp", encode(rgb, "BMP"))
    image("other/animated.gif", encode(palette, "GIF", **frames), "palette")

    for name in ("IMG_0001.JPG", "long.jpeg", "from_browser.jfif"):
        image(f"names/{name}", jpeg, "rgb", LOSSY)
    image("names/really_a_png.jpg", png)
    for name in ("with spaces", "café été", "東京の写真", "a,b;c", "it's [1] (copy) #2 & 50%"):
        image(f"names/{name}.png", png)
    image("top_level.png", png)
    image("nested/2024/06/day one/deep.png", png)
    image("linked/through_symlink.png", png)
    (images / "nested/2024/loop").symlink_to("..", target_is_directory=True)
    image("sizes/1x1.png", encode(looks["dot"], "PNG"), "dot")
    image("sizes/4000x20.png", encode(looks["strip"], "PNG"), "strip")

    apple_double = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        ".ljust(4096, b"\0")
    write(".DS_Store", b"\x00\x00\x00\x01Bud1".ljust(512, b"\0"), "ignored")
    write("jpeg/._baseline.jpg", apple_double, "ignored")
    write("jpeg/Thumbs.db", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1".ljust(512, b"\0"), "ignored")
    write("__MACOSX/jpeg/._baseline.jpg", apple_double, "ignored")
    write(".ipynb_checkpoints/top_level-checkpoint.png", png, "ignored")
    write("notes.txt", b"Pictures from the trip.\n", "ignored")

    write("broken/empty.jpg", b"", "unreadable")
    write("broken/truncated.jpg", jpeg[: len(jpeg) // 2], "unreadable")
    write("broken/error_page.jpg", b"<!DOCTYPE html><h1>404 Not Found</h1>\n", "unreadable")
    (images / "broken/dangling.jpg").symlink_to("moved_away.jpg")
    expected["broken/dangling.jpg"] = {"status": "unreadable"}

    text = json.dumps(expected, indent=2, sort_keys=True, ensure_ascii=False)
    (out / "expected.json").write_text(text + "\n", encoding="utf-8")
