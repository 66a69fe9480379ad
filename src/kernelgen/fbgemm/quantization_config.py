"""FBGEMM's descriptions of a quantized format's parameters."""

from typing import Any


class QuantizationConfig:
    def get(self, name: str) -> Any:
        return -1


class FP8QuantizationConfig(QuantizationConfig):
    def __init__(self, exponent_bits: int, exponent_bias: int) -> None:
        power = 2**exponent_bits - 2 - exponent_bias
        self.config = {
            "exponent_bits": exponent_bits,
            "exponent_bias": exponent_bias,
            "max_position": 2**power * (2 - 2 ** (exponent_bits - 7)),
        }

    def get(self, name: str) -> Any:
        if name not in self.config:
            raise RuntimeError(f"an FP8QuantizationConfig has {list(self.config)}, not {name!r}")
        return self.config[name]
