"""What a serving module reads of the virtual tables that it was made from."""

from dataclasses import replace

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.quantized.serving.building import Part
from kernelgen.quantized.serving.changes import records_of
from kernelgen.quantized.serving.image import Image
from kernelgen.quantized.serving.sections import KeyedSection
from kernelgen.virtual.rows.virtual import VirtualRows


def commit_of(bags: EmbeddingBags) -> str | None:
    """The commit whose rows the virtual tables have, if nothing has changed them since."""
    if (cache := bags.engine.cache) is None or not cache.virtual:
        return None
    cache.saving.store_progress()
    commit = bags.current_commit
    for rows in cache.virtual.values():
        if rows.durable is None or rows.has_changed:
            return None
        if (rows.durable.current.id, rows.durable.current.progress) != (commit, rows.progress):
            return None
    return commit


def reseeded(section: KeyedSection, rows: VirtualRows) -> KeyedSection:
    """A load or an initialiser can change a table's first weights."""
    return replace(section, first_weights=rows.first_weights)


def part_of(section: KeyedSection, rows: VirtualRows) -> Part:
    chunks = (x for each in rows.scan() for x in records_of(section, each.ids, each.weights))
    return Part(section, len(rows), chunks)


def matching_tables(source: EmbeddingBags, image: Image) -> dict[int, VirtualRows]:
    """The source's table for each keyed one, by the latter's index."""
    if not isinstance(source, EmbeddingBags):
        raise TypeError(f"follow takes an EmbeddingBags, got {type(source).__name__}")
    keyed = {index: each for index, each in enumerate(image.sections) if each.is_keyed}
    tables = {index: source.virtual_table(each.name) for index, each in keyed.items()}
    if not tables:
        raise ValueError("there is no keyed table to follow: commits do not hold dense ones")
    for index, rows in tables.items():
        if not rows.table.read_only:
            raise ValueError(
                f"follow needs table {rows.name!r} with read_only=True, since moving a writer to "
                "its newest commit would roll it back. Give a writer's changes to apply()"
            )
        if rows.table.dim != keyed[index].dim:
            raise ValueError(
                f"table {rows.name!r} has dim {rows.table.dim}, and is served with "
                f"{keyed[index].dim}"
            )
    return tables
