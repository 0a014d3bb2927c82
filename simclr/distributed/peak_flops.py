"""The makers' figures for dense matrix products in half precision, with sums in fp32."""

import re

# The first that is a whole word of the device's name counts.
TERAFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
}


def peak_flops(device_name: str) -> float | None:
    if "MIG" in device_name or "Laptop" in device_name:  # a part of the card that it names
        return None
    matches = (tera for name, tera in TERAFLOPS.items() if re.search(rf"\b{name}\b", device_name))
    return next((tera * 1e12 for tera in matches), None)
