"""NVIDIA's specifications of the GPUs that the doctor and the metrics know."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str  # As the driver reports it.
    capability: tuple[int, int]
    gibibytes: int
    teraflops: int  # Dense, in 16 bits.
    gigabytes_per_second: int


# By their name for `--device`.
CARDS = {
    "a10": Card("NVIDIA A10", (8, 6), 24, 125, 600),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 80, 312, 2039),
    "a100-pcie": Card("NVIDIA A100 80GB PCIe", (8, 0), 80, 312, 1935),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", (8, 0), 40, 312, 1555),
    "a100-pcie-40gb": Card("NVIDIA A100-PCIE-40GB", (8, 0), 40, 312, 1555),
    "l4": Card("NVIDIA L4", (8, 9), 24, 121, 300),
    "l40s": Card("NVIDIA L40S", (8, 9), 48, 362, 864),
    "4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 24, 165, 1008),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 80, 989, 3350),
    "h100-pcie": Card("NVIDIA H100 PCIe", (9, 0), 80, 756, 2000),
    "h100-nvl": Card("NVIDIA H100 NVL", (9, 0), 94, 835, 3900),
    "h200": Card("NVIDIA H200", (9, 0), 141, 989, 4800),
    "b200": Card("NVIDIA B200", (10, 0), 180, 2250, 8000),
}
