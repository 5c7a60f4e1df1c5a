"""Seeded content for the writers, and the file that records what a tool read back."""

from pathlib import Path

import numpy as np

# What a format's own tool read: {episode id: {field: one row per step}}. Per-episode values go under "meta:<key>".
Reads = dict[str, dict[str, np.ndarray]]


def frames(rng: np.random.Generator, steps: int, height: int, width: int) -> np.ndarray:
    """Return uint8 [steps, height, width, 3]: a moving square, so a neighbouring frame or swapped channel shows."""
    y, x = np.mgrid[:height, :width]
    background = np.stack([x * 255 // width, y * 255 // height, np.full_like(x, rng.integers(256))], axis=-1)
    video = np.repeat(background[None], steps, axis=0).astype(np.uint8)
    for frame in video:
        top, left = rng.integers(height * 2 // 3), rng.integers(width * 2 // 3)
        frame[top : top + height // 3, left : left + width // 3] = rng.integers(256, size=3)
    return video


def save_expected(reads: Reads, folder: Path) -> None:
    """Write `expected.npz`, keyed "<episode id>:<field>" in episode order."""
    arrays = {f"{episode}:{name}": values for episode, fields in reads.items() for name, values in fields.items()}
    np.savez_compressed(folder / "expected.npz", allow_pickle=False, **arrays)
