"""The makers' peak FLOP/s for dense matrix products in half precision, with sums in fp32.

The numbers are as torchtitan, Lightning, JAX and others quote them.
"""

import re

# The first key that is a whole word of the device's name is used. Makers often print twice these
# numbers, for sparse matrices, and a GeForce card doubles them again with sums in fp16.
TERAFLOPS = {
    "GB300": 2500,
    "GB200": 2500,
    "B300": 2250,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H800 PCIe": 756,
    "H800": 989,
    "H20": 148,
    "A100": 312,
    "A800": 312,
    "A40": 150,
    "A30": 165,
    "A10": 125,
    "A10G": 70,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "T4": 65,
    "V100S": 130,
    "V100-PCIE": 112,
    "V100": 125,
    "RTX PRO 6000 Blackwell Workstation": 504,
    "RTX A6000": 155,
    "RTX 5090": 209.5,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "TPU v2": 45 / 2,  # A chip of these two generations is two devices.
    "TPU v3": 123 / 2,
    "TPU v4 lite": 137,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
}
# These words mark a partition or another version of a card, to which the table does not apply.
VARIANTS = r"\b(MIG|Laptop|Ti|D)\b"


def peak_flops(device_name: str) -> float | None:
    if re.search(VARIANTS, device_name):
        return None
    matches = (tera for name, tera in TERAFLOPS.items() if re.search(rf"\b{name}\b", device_name))
    return next((tera * 1e12 for tera in matches), None)
