"""Data for the examples, and the examples as they are and as they were without tailcut."""

import io
import json
import re
import shutil
import sys
import types
from pathlib import Path

import av
import numpy as np
import soundfile
from PIL import Image

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
RATE = 8000

_MARKED = re.compile(r"^( *)# (?:Was: (.*)|New:)\n.*\n", re.MULTILINE)


def without_tailcut(name):
    """An example's text with the marked lines as they were, and how many those are."""
    text = (EXAMPLES / f"{name}.py").read_text().replace("import tailcut.torch\n", "")
    return _MARKED.subn(lambda found: f"{found[1]}{found[2] or ''}\n", text)


def example(name, plain=False):
    module = sys.modules[name] = types.ModuleType(name)
    text = without_tailcut(name)[0] if plain else (EXAMPLES / f"{name}.py").read_text()
    exec(compile(text, name, "exec"), vars(module))
    return module


def write_pairs(root, count, side=64):
    """A mask's corner and a picture's red say which pair it is of, up to 256."""
    noise, rows = np.random.default_rng(0), []
    for kind in ("pictures", "masks"):
        (root / kind).mkdir(parents=True)
    for number in range(count):
        picture = noise.integers(0, 256, (side, side, 3), dtype=np.uint8)
        mask = picture[:, :, 1] // 64
        picture[:, :, 0] = number % 256
        mask[0, :4] = [number >> shift & 3 for shift in (0, 2, 4, 6)]
        rows.append({"picture": f"pictures/{number}.png", "mask": f"masks/{count - number}.png"})
        Image.fromarray(picture).save(root / rows[-1]["picture"], compress_level=1)
        Image.fromarray(mask).save(root / rows[-1]["mask"], compress_level=1)
    (root / "annotations.json").write_text(json.dumps(rows))
    return rows


def write_recordings(root, count):
    """Each has a length of its own, of half a second to two and a half."""
    noise = np.random.default_rng(0)
    (root / "audio").mkdir(parents=True)
    lengths = noise.choice(range(RATE // 2, 5 * RATE // 2), count, replace=False)
    with open(root / "manifest.jsonl", "w") as manifest:
        for number, length in enumerate(lengths.tolist()):
            path = f"audio/{number}.flac"
            soundfile.write(root / path, noise.uniform(-0.01, 0.01, length), RATE)
            row = {"audio_filepath": path, "duration": length / RATE, "label": number % 10}
            print(json.dumps(row), file=manifest)


def write_videos(root, count, seconds):
    """Copies of noise at about 1 MB a second, with a key frame in each second."""
    noise, options = np.random.default_rng(0), {"g": "25", "qmin": "2", "qmax": "2"}
    root.mkdir(parents=True)
    with av.open(root / "0.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 25, options, width=256, height=160)
        for _ in range(25 * seconds):
            planes = noise.integers(0, 256, (240, 256), dtype=np.uint8)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        video.mux(stream.encode())
    for number in range(1, count):
        shutil.copy(root / "0.mp4", root / f"{number}.mp4")
    (root / "videos.txt").write_text("".join(f"{number}.mp4\n" for number in range(count)))


class Counted(io.RawIOBase):
    """A file that notes the ranges that are asked of it."""

    def __init__(self, file, asked):
        self._file, self._asked = file, asked
        self.name, self.seek, self.tell = file.name, file.seek, file.tell

    def seekable(self):
        return True

    def readable(self):
        return True

    def read(self, size=-1):
        start, read = self.tell(), self._file.read(size)
        self._asked.append((self.name, start, len(read)))
        return read


def distinct_bytes(ranges):
    """Those of (name, start, size), each counted once."""
    total, reached = 0, {}
    for name, start, size in sorted(ranges):
        total += max(0, start + size - max(start, reached.get(name, 0)))
        reached[name] = max(reached.get(name, 0), start + size)
    return total
