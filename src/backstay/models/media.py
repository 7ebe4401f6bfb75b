"""Fits images to a provider's limits. Pillow is imported with the first image."""

import io
from typing import TYPE_CHECKING

import msgspec

from backstay.core.messages import Content, Image, Text

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 80_000_000  # A larger image is not decoded, as that would take hundreds of megabytes.
_READ = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SENT = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp"}


class ImageLimits(msgspec.Struct, frozen=True):
    """The longest side of an image in pixels, and the most bytes. Base64 adds a third to those."""

    side: int = 4096
    size: int = 3_700_000


def left_out(why: str) -> Text:
    """Return the note that takes an image's place."""
    return Text(f"(An image was left out here, because {why}. You have not seen it. Say so if it matters.)")


def fit(image: Image, limits: ImageLimits) -> tuple[Content, ...]:
    """Return what to send for an image: itself, a copy that is within the limits, or a note.

    An image that cannot be read here is left for the provider to judge.
    """
    import PIL.Image
    import PIL.ImageOps

    too_large = (left_out("it is too large"),)
    try:
        with PIL.Image.open(io.BytesIO(image.data), formats=_READ) as picture:
            kind = _SENT.get(picture.format or "")
            if kind and max(picture.size) <= limits.side and len(image.data) <= limits.size:
                return (Image(image.data, kind),)
            if picture.width * picture.height > MAX_PIXELS:
                return too_large
            upright = PIL.ImageOps.exif_transpose(picture)
            data, size = _reduced(upright, limits, is_photo=kind == "image/jpeg")
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        return too_large
    except Exception:  # Each of Pillow's decoders has errors of its own.
        return (image,) if len(image.data) <= limits.size else too_large
    if size == upright.size:
        return (Image(data),)
    # A model that points at pixels needs to know the scale.
    return Text("(This image was scaled from {}x{} to {}x{} pixels.)".format(*upright.size, *size)), Image(data)


def is_readable(image: Image) -> bool:
    """Return whether the whole image can be decoded."""
    import PIL.Image

    try:
        with PIL.Image.open(io.BytesIO(image.data), formats=_READ) as picture:
            return picture.width * picture.height <= MAX_PIXELS and picture.load() is not None
    except Exception:
        return False


def _reduced(picture: "PIL.Image.Image", limits: ImageLimits, *, is_photo: bool) -> tuple[bytes, tuple[int, int]]:
    """Return the image's bytes within the limits, and its size. A PNG keeps text sharp, so that is tried first."""
    import PIL.Image

    if picture.mode.startswith("I;16"):  # Converting would clip these to white.
        picture = picture.point(lambda value: value / 256)
    picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    side = min(limits.side, max(picture.size))
    picture.thumbnail((side, side))
    if not is_photo and len(data := _encoded(picture, "PNG")) <= limits.size:
        return data, picture.size
    if picture.mode == "RGBA":
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    while len(data := _encoded(picture, "JPEG")) > limits.size:
        side = side * 3 // 4
        picture.thumbnail((side, side))
    return data, picture.size


def _encoded(picture: "PIL.Image.Image", kind: str) -> bytes:
    picture.save(out := io.BytesIO(), kind, quality=85)
    return out.getvalue()
