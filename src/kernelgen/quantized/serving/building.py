"""Writes a new image, with an empty log."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from kernelgen.genscript.operators.quantized import MAX_STORED_ROWS, NO_REMAPPING, UNIT_BYTES
from kernelgen.quantized.lookups import Options
from kernelgen.quantized.serving import image as images
from kernelgen.quantized.serving.homes import Memory
from kernelgen.quantized.serving.image import (
    ALIGNMENT,
    HEADER_BYTES,
    Header,
    Image,
    State,
    aligned,
    checksum,
    described,
    keys_of,
)
from kernelgen.quantized.serving.sections import KeyedSection, Section

LEAST_LOG_BYTES = 1 << 20
_MOST_LOG_BYTES = UNIT_BYTES << 30  # well within a link's 31 bits
_SALTS = 8  # one fails less than once in millions, unless the ids were chosen to defeat it


class Part(NamedTuple):
    """A table to write. Its section need not say where it goes, nor how many slots it has."""

    section: Section
    rows: int  # at most
    chunks: Iterable[Tensor]  # of rows or records, as bytes
    remapping: Tensor | None = None


def parts_of(image: Image) -> list[Part]:
    return [
        Part(section, image.state.rows[index], image.chunks(index), image.remapping(index))
        for index, section in enumerate(image.sections)
    ]


def build(home: Memory, options: Options, parts: Sequence[Part], commit: str | None) -> None:
    sections, remappings, first_text = _arranged(parts)
    description = described(options, sections, remappings)
    first_log = first_text + len(description)
    most_state = len(State(commit, [part.rows for part in parts], [0] * len(parts)).packed())
    keyed_bytes = sum(each.rows * each.padded_bytes for each in sections if each.is_keyed)
    log_bytes = aligned(min(max(keyed_bytes // 4, LEAST_LOG_BYTES), _MOST_LOG_BYTES))
    size = first_log + most_state + log_bytes

    with home.replacing(size) as draft:
        data, rows = draft.data, []
        for index, (section, part) in enumerate(zip(sections, parts, strict=True)):
            rows.append(_fill(section.records(data), part))
            if isinstance(section, KeyedSection):
                sections[index] = _placed(data, section, rows[-1])
            if (remapping := part.remapping) is not None:
                start = remappings[0] + 4 * section.first_remapping
                data[start : start + remapping.nbytes] = remapping.view(data.dtype)
        data[first_text:first_log] = described(options, sections, remappings)
        state = State(commit, rows, [0] * len(parts)).packed()
        end = first_log + len(state)
        data[first_log:end] = state
        total = checksum(data, HEADER_BYTES, end)
        header = Header(size, first_text, first_log, first_log, end, total, end, edition=total)
        draft.set_header(header)


def _arranged(parts: Sequence[Part]) -> tuple[list[Section], list[int], int]:
    """The sections, the start and length of the remappings, and the end of both.

    Tables that stay on the host come first, so that a device copies all that follows them.
    """
    sections, position, remapped = [part.section for part in parts], HEADER_BYTES, 0
    for index in sorted(range(len(parts)), key=lambda index: not sections[index].on_host):
        section, rows, _, remapping = parts[index]
        if isinstance(section, KeyedSection):
            slots, buckets = rows + rows // 32 + 8, rows // 3 + 1
            if slots > MAX_STORED_ROWS:
                raise ValueError(f"{section.name!r} has too many rows to serve: {rows:,}")
            section = replace(section, rows=slots, buckets=buckets, first_pilot=position, salt=0)
            position = aligned(position + 2 * buckets)
        count = 0 if remapping is None else len(remapping)
        first = remapped if count else NO_REMAPPING
        section = replace(section, first_byte=position, remapped_ids=count, first_remapping=first)
        sections[index], remapped = section, remapped + count
        position = aligned(position + section.rows * section.padded_bytes)
    position += ALIGNMENT  # a kernel may read past the last row
    return sections, [position, remapped], aligned(position + 4 * remapped)


def _fill(records: Tensor, part: Part) -> int:
    done = 0
    for chunk in part.chunks:
        if done + len(chunk) > part.rows:
            raise RuntimeError(f"table {part.section.name!r} grew while it was being quantized")
        records[done : done + len(chunk), : chunk.shape[1]] = chunk
        done += len(chunk)
    return done if part.section.is_keyed else part.rows


def _placed(data: Tensor, section: KeyedSection, rows: int) -> KeyedSection:
    """Salts have one digit, so that the description keeps its length."""
    for salt in range(_SALTS):
        salted = replace(section, salt=salt)
        if images.kernels().place(data, keys_of(salted), rows):
            return salted
    raise ValueError(f"no hash parts the ids of table {section.name!r}; some may be repeated")
