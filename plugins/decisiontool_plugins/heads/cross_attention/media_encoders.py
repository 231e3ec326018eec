"""Media files as arrays. Each function raises ValueError, with the reason.

Frozen Hugging Face encoders for images, audio and video.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field as Key
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from decisiontool import extras, limits
from decisiontool.data import media_files
from decisiontool.errors import InputError, shorten_error
from decisiontool.events import Progress
from decisiontool.learning import backbones
from decisiontool.learning.backbones import Backbone
from decisiontool.learning.head import Resources
from decisiontool.learning.inference import get_device
from decisiontool.profiles import Settings
from decisiontool_plugins.heads import precision
from decisiontool_plugins.heads.cross_attention.token_features import TokenFeatures, load_or_compute

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")

# FFmpeg also knows playlists and the like, which would have it open other files and addresses.
_ONLY_THIS_FILE = {
    "format_whitelist": "wav,flac,mp3,ogg,aac,aiff,mov,mp4,m4a,matroska,webm,avi,gif",
    "protocol_whitelist": "none",
}


def require_media_extra() -> None:
    extras.require_extra("media", "Reading media", "av", "PIL")


def _check_size(width: int, height: int) -> None:
    if width * height > limits.MEDIA_PIXELS:
        raise ValueError(f"it has more than {limits.MEDIA_PIXELS:,} pixels")


def decode_image(path: Path) -> Any:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, "r", _IMAGE_FORMATS) as own:
            _check_size(*own.size)
            upright = _eight_bits(ImageOps.exif_transpose(own)).convert("RGBA")
    except UnidentifiedImageError:
        raise ValueError("it isn't a JPEG, PNG, WebP, BMP, GIF or TIFF image") from None
    except (OSError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(shorten_error(error)) from None
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _eight_bits(picture: Any) -> Any:
    """Pillow would clip a scan's deeper greys to white, so its own range is stretched instead."""
    from PIL import Image

    if picture.mode[0] not in "IF":
        return picture
    values = np.nan_to_num(np.asarray(picture, np.float64), posinf=0, neginf=0)
    scaled = (values - values.min()) / (np.ptp(values) or 1)
    return Image.fromarray((scaled * 255).round().astype(np.uint8))


@contextmanager
def _stream(path: Path, kind: str) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=_ONLY_THIS_FILE) as own:
            if not (streams := getattr(own.streams, kind)):
                raise ValueError(f"it holds no {kind}")
            yield own, streams[0]
    except (av.FFmpegError, OSError):
        raise ValueError(f"it is damaged, or in no known {kind} format") from None


def decode_audio(path: Path, rate: int, most_seconds: float) -> NDArray[np.float32]:
    """One channel, at `rate` samples a second."""
    import av

    resampler, parts, size = av.AudioResampler("flt", "mono", rate), list[Any](), 0
    with _stream(path, "audio") as (container, stream):
        for frame in container.decode(stream):
            parts += [each.to_ndarray()[0] for each in resampler.resample(frame)]
            if (size := size + frame.samples / frame.sample_rate) > most_seconds:
                raise ValueError(f"it lasts longer than {most_seconds:g} s")
        parts += [each.to_ndarray()[0] for each in resampler.resample(None)]
    if not parts or not np.isfinite(samples := np.concatenate(parts)).all():
        raise ValueError("it holds no usable sound")
    return np.asarray(samples, dtype=np.float32)


def decode_frames(path: Path, most: int, most_seconds: float) -> list[Any]:
    """The middle frame of each of `most` equal stretches, or every frame if there are fewer."""
    with _stream(path, "video") as (container, stream):
        _check_size(stream.width, stream.height)
        stamps = (p.dts if p.pts is None else p.pts for p in container.demux(stream) if p.size)
        if not (times := sorted(each for each in stamps if each is not None)):
            raise ValueError("it holds no frames")
        if (times[-1] - times[0]) * stream.time_base > most_seconds:
            raise ValueError(f"it lasts longer than {most_seconds:g} s")
        found = []
        for place in sorted({int((i + 0.5) * len(times) / most) for i in range(most)}):
            container.seek(times[place], stream=stream)
            later = (f for f in container.decode(stream) if f.pts is None or f.pts >= times[place])
            if (frame := next(later, None)) is None:
                raise ValueError("it is cut short")
            _check_size(frame.width, frame.height)
            found.append(frame.to_image())
    return found


_SECONDS_PER_WINDOW = 30


class MediaEncoderSettings(Settings):
    backbone: str
    """An encoder on the Hub, or a folder. Video takes an image encoder."""
    revision: str | None = None
    """A Hub commit or branch. A saved head pins the one that it was made with."""
    pooling: Literal["mean", "cls"] = "mean"
    """As the encoder was trained."""
    tokens: int = Key(default=16, ge=1)
    """A file's features are averaged down to this many."""
    frames: int = Key(default=8, ge=1, le=64)
    """How many are sampled from a video."""
    max_seconds: float = Key(default=300.0, gt=0)
    """The longest audio or video."""


class MediaEncoder:
    """One medium's encoder."""

    def __init__(
        self, medium: str, settings: MediaEncoderSettings, dtype: torch.dtype, resources: Resources
    ) -> None:
        require_media_extra()
        self.backbone = backbones.find_backbone(
            settings.backbone, settings.revision, resources.on_event
        )
        pinned = {"backbone": self.backbone.name, "revision": self.backbone.revision}
        self.medium, self.settings = medium, settings.model_copy(update=pinned)
        self._dtype, self._resources = dtype, resources

    @cached_property
    def size(self) -> int:
        config = self.backbone.config
        with self.backbone.report_load_errors():
            own = config.get("hidden_size") or config.get("d_model")
            return int(own or config["hidden_sizes"][-1])

    def encode(self, files: Mapping[Path, str]) -> dict[Path, TokenFeatures]:
        """`files` gives each one's record, for messages."""
        by_content = {media_files.hash_file(path): path for path in files}
        paths = list(by_content.values())

        def compute(missing: list[int]) -> Iterator[tuple[int, TokenFeatures]]:
            for done, place in enumerate(missing, 1):
                try:
                    decoded = self._decoded(paths[place])
                except ValueError as error:
                    where = f"Record {files[paths[place]]!r}: the file {paths[place]}"
                    raise InputError(f"{where} can't be read: {error}.") from None
                yield place, self._encoded(decoded)
                self._resources.on_event(Progress(f"Reading {self.medium}", done, len(missing)))

        identity = (self.medium, self.settings.model_dump(exclude={"backbone"}), self._dtype)
        cache, keys = self._resources.features(repr(identity)), list(by_content)
        found = dict(zip(keys, load_or_compute(cache, keys, self.size, compute), strict=True))
        return {path: found[media_files.hash_file(path)] for path in files}

    def _decoded(self, path: Path) -> list[Any]:
        own = self.settings
        if self.medium == "images":
            return [decode_image(path)]
        if self.medium == "videos":
            return decode_frames(path, own.frames, own.max_seconds)
        rate = _loaded(self.backbone, True)[0].sampling_rate
        samples = torch.from_numpy(decode_audio(path, rate, own.max_seconds))
        # Too short a piece would vanish in the encoder's convolutions.
        samples = torch.nn.functional.pad(samples, (0, max(0, rate // 10 - len(samples))))
        windows = -(-len(samples) // (rate * _SECONDS_PER_WINDOW))
        return [each.numpy() for each in samples.tensor_split(windows)]

    @torch.no_grad()
    def _encoded(self, pieces: list[Any]) -> TokenFeatures:
        """A piece is an image, a frame, or a window of sound."""
        hidden = list(map(self._hidden, pieces))
        cls = self.settings.pooling == "cls"
        summary = torch.stack([each[0] if cls else each.mean(dim=0) for each in hidden]).mean(dim=0)
        tokens = torch.cat([each[cls:] for each in hidden])
        kept = adaptive_avg_pool1d(tokens.T.cpu(), min(self.settings.tokens, len(tokens))).T
        return TokenFeatures.from_tensors(summary, kept.contiguous())

    def _hidden(self, piece: Any) -> Tensor:
        processor, model = _loaded(self.backbone, self.medium == "audio")
        if self.medium == "audio":
            inputs = processor(piece, sampling_rate=processor.sampling_rate, return_tensors="pt")
        else:
            inputs = processor(images=piece, return_tensors="pt")
        with precision.autocast(self._dtype, get_device()):
            hidden: Tensor = model(**inputs.to(get_device())).last_hidden_state[0].float()
        if self.medium != "audio":
            return hidden if hidden.ndim == 2 else hidden.flatten(1).T
        # Whisper pads every sound to 30 s, and the padding's features say nothing.
        heard: float = len(piece) / getattr(processor, "n_samples", len(piece))
        return hidden[: max(2, round(heard * len(hidden)))]


@lru_cache(maxsize=4)
def _loaded(backbone: Backbone, hears: bool) -> tuple[Any, Any]:
    model = backbone.load_model()
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    processor = backbone.load_processor("AutoFeatureExtractor" if hears else "AutoImageProcessor")
    return processor, encoder.eval().to(get_device())
