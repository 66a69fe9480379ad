"""Turns rows of floats into the bytes of a row format, and back."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelgen.genscript.row_formats import Minifloat, Plain, RowFormat, Scaled
from kernelgen.runtime.loader import torch_dtype

VALUES_AT_ONCE = 2**22  # the encoder's temporaries take some tens of megabytes


def encode(rows: Tensor, row_format: RowFormat) -> Tensor:
    """The unpadded bytes of each row. Raises ValueError for a value that the format cannot hold."""
    values = rows.float()
    if isinstance(row_format, Scaled):
        return _encode_scaled(values, row_format)
    if isinstance(row_format, Minifloat):
        return _encode_minifloat(values, row_format)
    assert isinstance(row_format, Plain)
    stored = rows.to(torch_dtype(row_format.dtype)).contiguous()
    _require(stored.isfinite() == values.isfinite(), values, row_format)
    return stored.view(torch.uint8)


def encode_table(name: str, rows: Tensor, row_format: RowFormat) -> Tensor:
    """`encode`, with an error that names the table."""
    try:
        return encode(rows, row_format)
    except ValueError as error:
        raise ValueError(f"table {name!r}: {error}") from None


def decode(encoded: Tensor, row_format: RowFormat, dim: int) -> Tensor:
    """The fp32 values of rows of bytes."""
    header, body = encoded[:, : row_format.header_bytes], encoded[:, row_format.header_bytes :]
    if isinstance(row_format, Plain):
        return _reinterpret(body, torch_dtype(row_format.dtype))[:, :dim].float()
    places = _places(row_format.bits, encoded.device)
    codes = (body[:, :, None] >> places & (1 << row_format.bits) - 1).flatten(1)[:, :dim]
    if isinstance(row_format, Minifloat):
        sizes = _sizes(row_format, encoded.device)
        return torch.cat([sizes, -sizes])[codes.int()]
    scale, bias = _reinterpret(header, torch.float16).float().chunk(2, dim=1)
    return torch.addcmul(bias, scale, codes.float())


def _encode_scaled(values: Tensor, row_format: Scaled) -> Tensor:
    # The header is rounded outwards, so that codes cover the row and err by half a step at most.
    low, high = values.aminmax(dim=1, keepdim=True)
    bias = -_half_at_least(-low)
    scale = _half_at_least((high - bias) / row_format.largest_code)
    header = torch.cat([scale, bias], dim=1)
    _require(header.isfinite().all(dim=1, keepdim=True), low.where(-low > high, high), row_format)
    steps = (values - bias).div_(scale.where(scale > 0, 1))
    codes = steps.round_().clamp_(0, row_format.largest_code).to(torch.uint8)
    return torch.cat([header.view(torch.uint8), _pack(codes, row_format.bits)], dim=1)


def _half_at_least(values: Tensor) -> Tensor:
    nearest = values.half()
    return nearest.where(nearest >= values, nearest.nextafter(torch.full_like(nearest, math.inf)))


def _encode_minifloat(values: Tensor, row_format: Minifloat) -> Tensor:
    sizes, wanted = _sizes(row_format, values.device), values.abs()
    half_steps = sizes.diff() / 2
    _require(wanted <= sizes[-1] + half_steps[-1], values, row_format)
    codes = torch.bucketize(wanted.contiguous(), sizes[:-1] + half_steps, out_int32=True)
    return _pack(codes.add_(values < 0, alpha=len(sizes)).to(torch.uint8), row_format.bits)


def _sizes(row_format: Minifloat, device: torch.device) -> Tensor:
    """The value of each code without a sign, which rises with the code."""
    unit = 1 << row_format.fraction_bits
    codes = (divmod(code, unit) for code in range(1 << row_format.bits - 1))
    steps = [(fraction + unit) << power - 1 if power else fraction for power, fraction in codes]
    sizes = [step * row_format.smallest_normal / unit for step in steps]
    return torch.tensor(sizes, dtype=torch.float32, device=device)


def _places(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def _pack(codes: Tensor, bits: int) -> Tensor:
    places = _places(bits, codes.device)
    by_byte = pad(codes, (0, -codes.shape[1] % len(places))).reshape(-1, len(places))
    return (by_byte << places).sum(dim=1, dtype=torch.uint8).view(len(codes), -1)


def _reinterpret(columns: Tensor, dtype: torch.dtype) -> Tensor:
    return columns.clone(memory_format=torch.contiguous_format).view(dtype)


def _require(fits: Tensor, values: Tensor, row_format: RowFormat) -> None:
    if not fits.all():
        raise ValueError(f"{row_format.name} cannot hold the value {float(values[~fits][0]):g}")
