"""The cache keys and recipes of release 0.3, restated. They hold files' dates, so no fixture can store them."""

import hashlib
import json

CLIP_FORMAT = "ClipFormat(buckets=((32, 32),), num_frames=5, fps=16.0, strict_fps=False)"


def digest(*ingredients):
    return hashlib.sha256(json.dumps(ingredients, sort_keys=True).encode()).hexdigest()[:32]


def stamp(path, dated=True):
    if path.is_dir():
        return {file.name: stamp(file, dated) for file in path.iterdir()}
    content = path.read_bytes()
    return (
        len(content),
        hashlib.sha256(content[: 2**20]).hexdigest(),
        path.stat().st_mtime_ns if dated else None,
    )


def clip_key(model, video, says_reading=True):
    """With `--height 32 --width 32 --no-buckets`. Before 0.3 a key did not say how its clip was read."""
    key = digest(digest("video", [stamp(model / "vae")], CLIP_FORMAT), video.name, stamp(video))
    return digest(key, 2) if says_reading else key


def text_key(model, text):
    parts = [stamp(model / "text_encoder"), stamp(model / "tokenizer")]
    return digest(digest("text", parts, "torch.float32"), 8, text)


def recipe(model, videos):
    """The entries that differ from today's."""

    def checksums(files):
        return digest([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])

    return {
        "model": digest(stamp(model / "transformer", dated=False)),
        "weights": checksums([*model.glob("transformer/*.safetensors"), *model.glob("vae/*.safetensors")]),
        "clips": checksums(videos),
        "flow_shift": None,
    }
