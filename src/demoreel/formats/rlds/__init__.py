"""RLDS: episodes as TFDS writes them, one TFRecord each. Read without TensorFlow."""

from pathlib import Path

from demoreel.dataset.source import OpenOptions, Source


def recognizes(path: Path) -> bool:
    """Hugging Face datasets have a dataset_info.json too, so that alone is not enough."""
    return (path / "dataset_info.json").is_file() and (
        (path / "features.json").is_file() or any(path.glob("*.tfrecord*"))
    )


def read(path: Path, options: OpenOptions) -> Source:
    from demoreel.formats.rlds.reader import read_rlds

    return read_rlds(path, options)
