"""Cut the bundled sample from Debian's `dataset-fashion-mnist` package."""

import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SOURCE = Path("/usr/share/datasets/fashion-mnist")


def read_idx(name: str, header_bytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(gzip.decompress((SOURCE / name).read_bytes()), np.uint8)[header_bytes:]


def cut(split: str, per_class: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    images = read_idx(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read_idx(f"{split}-labels-idx1-ubyte.gz", 8)
    kept = np.sort(np.concatenate([np.flatnonzero(labels == c)[:per_class] for c in range(10)]))
    return images[kept], labels[kept]


if __name__ == "__main__":
    train_images, train_labels = cut("train", 600)
    val_images, val_labels = cut("t10k", 100)
    np.savez_compressed(
        Path(__file__).with_name("fashion_mnist.npz"),
        train_images=train_images,
        train_labels=train_labels,
        val_images=val_images,
        val_labels=val_labels,
    )
