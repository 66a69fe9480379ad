"""Replaces a program's lookups by launches whose layout is worked out now, and kept as constants.

So C++ needs no layout of its own, and a call costs the same for any number of tables. It also keeps
AOTInductor from storing a whole flat tensor for each table that views it.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from kernelgen.embedding.exported import prepared_for
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.native.lookups import LOOKUP, QUANTIZED_LOOKUP
from kernelgen.genscript.signatures import Signature
from kernelgen.quantized.layout import joined
from kernelgen.quantized.torch_ops import engine_from
from kernelgen.shipping.lookups import OPERATORS, details_of
from kernelgen.tables.forward import ForwardPass
from kernelgen.tables.layout import Group, Layout
from kernelgen.tables.variable_batch import VariableBatches, by_feature
from kernelgen.torch_compat.packaging import arguments_of, inlined_module

aten = torch.ops.aten
Launch = dict[str, Any]  # those arguments of an operator that are the same in every call


def lowered(program: ExportedProgram) -> GraphModule:
    """The program itself is not changed."""
    module = inlined_module(program)
    for node in list(module.graph.nodes):
        if node.target is torch.ops.kernelgen.embedding_bags.default:
            _Lookup(module, node).lower_plain()
        elif node.target is torch.ops.kernelgen.quantized_embedding_bags.default:
            _Lookup(module, node).lower_quantized()
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


class _Lookup:
    def __init__(self, module: GraphModule, node: Node) -> None:
        self.module, self.node, self.given = module, node, arguments_of(node)
        self.device = node.meta["val"].device

    def lower_plain(self) -> None:
        tables, sizes = self._constant("tables"), self._constant("batch_sizes")
        forward, layouts, _ = prepared_for(tables, self.given["description"])
        in_place = (each for each in layouts if each.groups[0].flat_behind(tables) is not None)
        layout = next(in_place, layouts[0])
        segments, shared = layout.segments, _shared_by_launches(forward, layout)
        shared["pooling"] = "sum" if forward.pooling == "mean" else forward.pooling
        shared["unit_bags"] = 1
        if batch_sizes := by_feature(sizes, len(layout.feature_tables)):
            plan = VariableBatches(layout).plan(batch_sizes, sum(sizes))
            segments = plan.segments
            shared |= {"features": max(sum(sizes), 1), "unit_bags": plan.most_bags}
            shared |= {"width": plan.output_count} if forward.pooling != "none" else {}
        launches = [
            shared | {"weights": _flat(group, tables), "segments": own, "widest": group.widest}
            for group, own in zip(layout.groups, segments, strict=True)
        ]
        self._replace(LOOKUP, launches)

    def lower_quantized(self) -> None:
        given = self.given
        remappings = dict(zip(given["remapped_tables"], self._constant("remappings"), strict=True))
        engine = engine_from(given["description"], given["dtype"], on_host=False)
        if given["sample_weights"] is not None and given["dtype"] is torch.uint8:
            raise ValueError("rows that come out as they are stored take no per_sample_weights")
        engine.place(self._constant("rows"), remappings, self.device)
        layout = engine.storage.layout
        shared = _shared_by_launches(engine, layout) | {
            "remappings": joined(engine.buffers()[1], self.device, True) if remappings else None,
            "pooled": engine.pooling != "none",
            "count_padding": engine.options.count_padding,
            "width": engine.widths[0] if engine.pooling == "none" else layout.output_width,
        }
        parts = zip(layout.groups, engine.storage.flats, layout.segments, strict=True)
        launches = [
            shared
            | {"weights": flat, "segments": segments, "widest": group.widest}
            | {"row_format": engine.tables[min(group.places)].format.name}
            | {"row_alignment": math.gcd(16, *(table.row_stride for _, table in group.members))}
            for group, flat, segments in parts
        ]
        self._replace(QUANTIZED_LOOKUP, launches)

    def _replace(self, signature: Signature, launches: Sequence[Launch]) -> None:
        graph, given, shape = self.module.graph, self.given, self.given["shape"]
        with graph.inserting_before(self.node):
            output = graph.call_function(
                aten.new_empty.default, (given["indices"], shape), {"dtype": given["dtype"]}
            )
            is_flat = next(x.flat for x in signature.example.inputs if x.name == "output")
            factors = given["sample_weights"]
            batch = {
                "indices": given["indices"],
                "offsets": given["offsets"],
                "sample_weights": factors and graph.call_method("float", (factors,)),
                "output": graph.call_method("view", (output, -1)) if is_flat else output,
                "output_type": str(DType.parse(given["dtype"])),
            }
            for launch in launches:
                values = [(launch | batch)[name] for name in signature.parameters]
                values = [self._keep(x) if isinstance(x, Tensor) else x for x in values]
                graph.call_function(OPERATORS[signature], tuple(values))
        self.node.replace_all_uses_with(output, propagate_meta=True)
        graph.erase_node(self.node)

    def _keep(self, tensor: Tensor) -> Node:
        """Lookups of the same tables share one constant."""
        for name in _constant_names():
            known = getattr(self.module, name, None)
            if known is None:
                self.module.register_buffer(name, tensor)
            elif not known.is_set_to(tensor):
                continue
            break
        node = self.module.graph.get_attr(name)
        node.meta["val"] = self.node.meta["val"].fake_mode.from_tensor(tensor, static_shapes=True)
        return node

    def _constant(self, name: str) -> Any:
        def value_of(node: Node) -> Any:
            if node.op == "get_attr":
                return attrgetter(str(node.target))(self.module).detach()
            if not callable(node.target):
                raise ValueError(
                    f"a lookup cannot be packaged if its {name} depend on the program's inputs, "
                    f"as they do on {node.name!r}"
                )
            return node.target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))

        return map_arg(self.given[name], value_of)


def _constant_names() -> Iterator[str]:
    return (f"kernelgen_constant{number}" for number in count())


def _shared_by_launches(forward: ForwardPass, layout: Layout) -> Launch:
    return {
        "alignment": layout.alignment,
        "mean": forward.pooling == "mean",
        "skip_bad_ids": forward.bad_ids == "skip",
        "features": len(layout.feature_tables),
        "width": layout.feature_widths[0] if forward.pooling == "none" else layout.output_width,
        "details": details_of(forward),
    }


def _flat(group: Group, tables: Sequence[Tensor]) -> Tensor:
    if (flat := group.flat_behind(tables)) is None:
        flat = tables[min(group.places)].new_zeros(group.weight_count)
        for index, place in group.places.items():
            place.elements(flat).copy_(tables[index])
    return flat
