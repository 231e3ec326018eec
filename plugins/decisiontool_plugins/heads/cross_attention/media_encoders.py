"""Decodes image, audio and video files, and encodes them with frozen Hugging Face models.

Each `decode_` function raises ValueError, with the reason, for a file that it can't read.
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

from decisiontool import extras
from decisiontool.data import media_files
from decisiontool.errors import InputError, shorten_error
from decisiontool.events import Progress
from decisiontool.learning.backbones import Backbone
from decisiontool.learning.encoders import precision
from decisiontool.learning.encoders.settings import PretrainedSettings, pin_backbone
from decisiontool.learning.inference import get_device
from decisiontool.learning.resources import Resources
from decisiontool_plugins.heads.cross_attention.token_features import TokenFeatures
from decisiontool_runtime import limits
from decisiontool_runtime.engine.caching import load_or_compute

_SECONDS_PER_WINDOW = 30
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")

# FFmpeg also reads playlists and similar formats, which would make it open other files and URLs.
_ONLY_THIS_FILE = {
    "format_whitelist": "wav,flac,mp3,ogg,aac,aiff,mov,mp4,m4a,matroska,webm,avi,gif",
    "protocol_whitelist": "none",
}


def _check_size(width: int, height: int) -> None:
    if width * height > limits.MEDIA_PIXELS:
        raise ValueError(f"it has more than {limits.MEDIA_PIXELS:,} pixels")


def decode_image(path: Path) -> Any:
    """Return an upright RGB Pillow image, with any transparency filled in white."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, "r", _IMAGE_FORMATS) as raw:
            _check_size(*raw.size)
            upright = _to_eight_bits(ImageOps.exif_transpose(raw)).convert("RGBA")
    except UnidentifiedImageError:
        raise ValueError("it isn't a JPEG, PNG, WebP, BMP, GIF or TIFF image") from None
    except (OSError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(shorten_error(error)) from None
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _to_eight_bits(image: Any) -> Any:
    """Rescale a 16-bit or floating-point image to 8 bits. Pillow would clip it to white instead."""
    from PIL import Image

    if image.mode[0] not in "IF":
        return image
    values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    scaled = (values - values.min()) / (np.ptp(values) or 1)
    return Image.fromarray((scaled * 255).round().astype(np.uint8))


@contextmanager
def _open_stream(path: Path, kind: str) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        with path.open("rb") as raw, av.open(raw, "r", container_options=_ONLY_THIS_FILE) as file:
            if not (streams := getattr(file.streams, kind)):
                raise ValueError(f"it holds no {kind}")
            yield file, streams[0]
    except (av.FFmpegError, OSError):
        raise ValueError(f"it is damaged, or in no known {kind} format") from None


def decode_audio(path: Path, rate: int, max_seconds: float) -> NDArray[np.float32]:
    """Return the audio as one channel, at `rate` samples a second."""
    import av

    resampler, parts, seconds = av.AudioResampler("flt", "mono", rate), list[Any](), 0
    with _open_stream(path, "audio") as (container, stream):
        for frame in container.decode(stream):
            parts += [part.to_ndarray()[0] for part in resampler.resample(frame)]
            if (seconds := seconds + frame.samples / frame.sample_rate) > max_seconds:
                raise ValueError(f"it lasts longer than {max_seconds:g} s")
        parts += [part.to_ndarray()[0] for part in resampler.resample(None)]
    if not parts or not np.isfinite(samples := np.concatenate(parts)).all():
        raise ValueError("it holds no usable sound")
    return np.asarray(samples, dtype=np.float32)


def decode_frames(path: Path, count: int, max_seconds: float) -> list[Any]:
    """Return the middle frame of each of `count` equal spans, or all frames if there are fewer."""
    with _open_stream(path, "video") as (container, stream):
        _check_size(stream.width, stream.height)
        stamps = (p.dts if p.pts is None else p.pts for p in container.demux(stream) if p.size)
        if not (times := sorted(stamp for stamp in stamps if stamp is not None)):
            raise ValueError("it holds no frames")
        if (times[-1] - times[0]) * stream.time_base > max_seconds:
            raise ValueError(f"it lasts longer than {max_seconds:g} s")
        frames = []
        for index in sorted({int((i + 0.5) * len(times) / count) for i in range(count)}):
            container.seek(times[index], stream=stream)
            later = (f for f in container.decode(stream) if f.pts is None or f.pts >= times[index])
            if (frame := next(later, None)) is None:
                raise ValueError("it is truncated")
            _check_size(frame.width, frame.height)
            frames.append(frame.to_image())
    return frames


class MediaEncoderSettings(PretrainedSettings):
    backbone: str
    """An encoder on the Hub, or a folder. Video takes an image encoder."""
    pooling: Literal["mean", "cls"] = "mean"
    """How token states become one vector. Use the pooling that the encoder was trained with."""
    tokens: int = Key(default=16, ge=1)
    """A file's token features are averaged down to at most this many tokens."""
    frames: int = Key(default=8, ge=1, le=64)
    """The number of frames sampled from a video."""
    max_seconds: float = Key(default=300.0, gt=0)
    """The maximum duration of an audio or video file. A longer file is refused."""


class MediaEncoder:
    """Computes and caches the frozen features of one medium's files."""

    def __init__(
        self, medium: str, settings: MediaEncoderSettings, dtype: torch.dtype, resources: Resources
    ) -> None:
        extras.require_extra("media", "Reading media", "av", "PIL")
        self.settings, self.backbone = pin_backbone(settings, resources.on_event)
        self.medium, self._dtype, self._resources = medium, dtype, resources

    @cached_property
    def size(self) -> int:
        config = self.backbone.config
        with self.backbone.report_load_errors():
            size = config.get("hidden_size") or config.get("d_model")
            return int(size or config["hidden_sizes"][-1])

    def encode(self, files: Mapping[Path, str]) -> dict[Path, TokenFeatures]:
        """Return each file's features. `files` maps a path to its record's id, for errors."""
        by_hash = {media_files.hash_file(path): path for path in files}
        hashes, paths = list(by_hash), list(by_hash.values())

        def compute(missing: list[int]) -> Iterator[tuple[int, bytes]]:
            for done, index in enumerate(missing, 1):
                try:
                    pieces = self._decode(paths[index])
                except ValueError as error:
                    culprit = f"Record {files[paths[index]]!r}: the file {paths[index]}"
                    raise InputError(f"{culprit} can't be read: {error}.") from None
                yield index, self._pool(pieces).to_bytes()
                self._resources.on_event(Progress(f"Reading {self.medium}", done, len(missing)))

        key = (self.medium, self.settings.model_dump(exclude={"backbone"}), self._dtype)
        stored = load_or_compute(self._resources.features(repr(key)), hashes, compute)
        features = {hashes[i]: TokenFeatures.from_bytes(data, self.size) for i, data in stored}
        return {path: features[media_files.hash_file(path)] for path in files}

    def _decode(self, path: Path) -> list[Any]:
        """Return the file's pieces: one image, a video's frames, or windows of audio."""
        if self.medium == "images":
            return [decode_image(path)]
        if self.medium == "videos":
            return decode_frames(path, self.settings.frames, self.settings.max_seconds)
        rate = _load_encoder(self.backbone, is_audio=True)[0].sampling_rate
        samples = torch.from_numpy(decode_audio(path, rate, self.settings.max_seconds))
        # The encoder's convolutions would leave no output for a very short clip, so pad to 0.1 s.
        samples = torch.nn.functional.pad(samples, (0, max(0, rate // 10 - len(samples))))
        windows = -(-len(samples) // (rate * _SECONDS_PER_WINDOW))
        return [window.numpy() for window in samples.tensor_split(windows)]

    @torch.no_grad()
    def _pool(self, pieces: list[Any]) -> TokenFeatures:
        """Encode the pieces, and average their token states down to `settings.tokens`."""
        hidden = list(map(self._run_model, pieces))
        has_cls = self.settings.pooling == "cls"
        summary = torch.stack([h[0] if has_cls else h.mean(dim=0) for h in hidden]).mean(dim=0)
        tokens = torch.cat([h[1:] if has_cls else h for h in hidden])
        pooled = adaptive_avg_pool1d(tokens.T.cpu(), min(self.settings.tokens, len(tokens))).T
        return TokenFeatures.from_tensors(summary, pooled.contiguous())

    def _run_model(self, piece: Any) -> Tensor:
        processor, model = _load_encoder(self.backbone, is_audio=self.medium == "audio")
        if self.medium == "audio":
            inputs = processor(piece, sampling_rate=processor.sampling_rate, return_tensors="pt")
        else:
            inputs = processor(images=piece, return_tensors="pt")
        with precision.autocast(self._dtype, get_device()):
            hidden: Tensor = model(**inputs.to(get_device())).last_hidden_state[0].float()
        if self.medium != "audio":
            return hidden if hidden.ndim == 2 else hidden.flatten(1).T
        # Whisper pads every clip to 30 s. The padding's features carry no information.
        real_share: float = len(piece) / getattr(processor, "n_samples", len(piece))
        return hidden[: max(2, round(real_share * len(hidden)))]


@lru_cache(maxsize=4)
def _load_encoder(backbone: Backbone, *, is_audio: bool) -> tuple[Any, Any]:
    """Return the backbone's preprocessor and its encoder."""
    model = backbone.load_model()
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    auto_class = "AutoFeatureExtractor" if is_audio else "AutoImageProcessor"
    return backbone.load_processor(auto_class), encoder.eval().to(get_device())
