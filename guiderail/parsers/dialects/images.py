"""The images of one request, checked from their headers without decoding any pixels."""

import base64
import io

from guiderail import limits
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Image
from guiderail.parsers.dialects.fields import invalid

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class Images:
    def __init__(self) -> None:
        self._count = 0
        self._pixels = 0

    def from_url(self, url: str, param: str) -> Image:
        if url[:5].lower() != "data:":
            raise RequestError(
                f"{param}: this server fetches no remote URL. Send the image as a data URL.",
                param=param,
                code="invalid_image_url",
            )
        header, _, data = url.partition(",")
        if not header.lower().endswith(";base64"):
            raise invalid(param, "must be a base64 data URL")
        return self.from_base64(data, param)

    def from_base64(self, text: str, param: str) -> Image:
        self._count += 1
        limits.enforce(self._count, limits.IMAGES, "images in a request", param)
        limits.enforce(len(text) * 3 // 4 - 2, limits.IMAGE_BYTES, "bytes in an image", param)
        try:
            data = base64.b64decode(text + "==")
        except ValueError:
            raise invalid(param, "is not valid base64") from None
        pixels = _pixels(data, param)
        limits.enforce(pixels, limits.IMAGE_PIXELS, "pixels in an image", param)
        self._pixels += pixels
        limits.enforce(self._pixels, limits.ALL_IMAGE_PIXELS, "pixels in all images", param)
        return Image(data, param)


def _pixels(data: bytes, param: str) -> int:
    from PIL import Image as Pillow

    try:
        with Pillow.open(io.BytesIO(data), formats=_FORMATS) as image:
            return image.width * image.height
    except Pillow.DecompressionBombError:
        return limits.IMAGE_PIXELS + 1
    except (OSError, ValueError, SyntaxError):
        raise invalid(param, "is not a PNG, JPEG, WebP or GIF image") from None
