"""Every module and function family, behind one interface that the contracts are written against.

To put a new family under every contract, add a subclass of `Subject` and list it in `SUBJECTS`.
Only names from the manual are used here.
"""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import pytest
import torch
from torch import nn

from kernelgen import (
    EmbeddingBags,
    HostTable,
    Table,
    VirtualTable,
    delta_rule,
    fbgemm,
    optim,
    rowwise,
    sampling,
)
from kernelgen.quantized import QuantizedEmbeddingBags, quantize
from tests.contracts.comparing import snapshot


class Mistake(NamedTuple):
    """A change to one input, and the error that it must cause."""

    input: str
    change: Callable
    error: type[Exception]
    message: str

    def made_in(self, inputs):
        return inputs | {self.input: self.change(inputs[self.input])}


def replacing(position, value):
    def change(tensor):
        changed = tensor.clone()
        changed[position] = value
        return changed

    return change


def generator_for(seed):
    """Nothing here uses torch's own generator, so threads can build equal subjects at once."""
    return torch.Generator().manual_seed(seed)


class Subject:
    """Two subjects of one kind and seed are equal, bit for bit."""

    has_state = False  # its module has something to save and copy
    trains = False  # backward, then `step`, changes that state
    is_fused = False  # `optimizer.step()` runs a kernel
    updates_in_backward = False
    is_cached = False  # it has host or virtual tables
    loaded_by_torch = False  # its state is one ordinary parameter
    is_sparse = False  # its gradients are sparse tensors
    compiles_whole = True
    exports = True
    differentiable = ()  # the inputs that get a gradient
    written = ()  # the inputs that a call is meant to write to
    fault = None  # a mistake that only the kernel can find
    refusals = ()  # other mistakes
    oversized = None  # a method that gives inputs past a documented limit, which take no memory

    def __init__(self, device, seed=0, module=None):
        """A `module` that is given is used as it is."""
        self.device = device
        self.module = self.new_module(device) if module is None else module
        if module is None:
            self.fill(seed)
        self.optimizer = self.new_optimizer(seed)

    @classmethod
    def new_module(cls, device):
        return Function(cls.function)

    def fill(self, seed):
        """Give the module its first state."""

    def new_optimizer(self, seed):
        return None

    def draw(self, generator):
        """CPU tensors by name, in the order of the module's arguments. Their shapes never vary."""
        raise NotImplementedError

    def check(self):
        """Raise any error that is still on its way from the device."""

    def inputs(self, seed):
        return {name: x.to(self.device) for name, x in self.draw(generator_for(seed)).items()}

    def results(self, inputs, call=None):
        """What a call returns, and then what it wrote to."""
        returned = (self.module if call is None else call)(*inputs.values())
        returned = returned if isinstance(returned, tuple | list) else [returned]
        return [*returned, *(inputs[name] for name in self.written)]

    @torch.no_grad()
    def serve(self, seed, call=None):
        return self.results(self.inputs(seed), call)

    def loss(self, inputs, call=None):
        """Each element of the output gets a gradient of its own, which depends on its value."""
        return self.results(inputs, call)[0].float().sin().sum()

    def step(self):
        if self.optimizer is not None:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def train(self, seeds, call=None):
        """One that does not train only serves, so that a test can treat all alike."""
        for seed in seeds:
            if self.trains:
                self.loss(self.inputs(seed), call).backward()
                self.step()
            else:
                self.serve(seed, call)
        return self

    def checkpoint(self):
        parts = {"module": self.module, "optimizer": self.optimizer}
        return {name: part.state_dict() for name, part in parts.items() if part is not None}

    def load(self, checkpoint):
        for name, saved in checkpoint.items():
            getattr(self, name).load_state_dict(saved)

    def state(self):
        """A result is part of it, in case the kernels do not read what the checkpoint shows."""
        return snapshot(self.checkpoint() | {"results": self.serve(1000)})


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


ROWS, DIMS, SAMPLES, IDS, CACHE_ROWS = 200, (8, 16, 8), 8, 72, 10


class Lookup(Subject):
    """Three tables. The last is always dense, so that it has ids that are out of range."""

    has_state = True
    fault = Mistake("indices", replacing(-1, 777), IndexError, "777")
    refusals = (
        Mistake("offsets", replacing(3, -5), ValueError, "offsets"),
        Mistake("offsets", lambda offsets: offsets[1:], ValueError, "offsets"),
        Mistake("indices", torch.Tensor.float, TypeError, "indices"),
    )

    def draw(self, generator):
        cuts = torch.randint(IDS, (len(DIMS) * SAMPLES - 1,), generator=generator).sort().values
        return {
            "indices": torch.randint(ROWS, (IDS,), generator=generator),
            "offsets": torch.cat([torch.tensor([0]), cuts, torch.tensor([IDS])]),
        }

    def oversized(self):
        indices = torch.tensor(0, device=self.device).expand(2**30 + 1)
        offsets = torch.tensor([0, 0, 0, len(indices)], device=self.device)
        return {"indices": indices, "offsets": offsets}

    def check(self):
        self.module.check()

    def fill(self, seed):
        generator = generator_for(seed)
        for weights in self.weights():
            weights.copy_(torch.randn(weights.shape, generator=generator))

    def weights(self):
        return self.module.weights


class DenseGradients(Lookup):
    """Two tables have one type, and so may share memory. The third has another."""

    trains = True

    @classmethod
    def table(cls, dim, name, dtype):
        return Table(ROWS, dim, name, dtype)

    @classmethod
    def new_module(cls, device):
        first = cls.table(DIMS[0], "a", torch.float32), cls.table(DIMS[1], "b", torch.float16)
        tables = [*first, Table(ROWS, DIMS[2], "c")]
        return EmbeddingBags(tables, device=device, sparse=cls.is_sparse)

    def new_optimizer(self, seed):
        return torch.optim.SGD(self.module.parameters(), lr=0.1, momentum=0.5)


class SparseGradients(DenseGradients):
    is_sparse, compiles_whole = True, False

    @classmethod
    def table(cls, dim, name, dtype):
        """torch cannot add sparse fp16 gradients on a CPU."""
        return Table(ROWS, dim, name)

    def new_optimizer(self, seed):
        return torch.optim.SGD(self.module.parameters(), lr=0.1)


class Fused(DenseGradients):
    """The fp16 table is rounded at random, so its bits depend on the seed and the step count."""

    is_fused = True

    def new_optimizer(self, seed):
        return optim.RowwiseAdagrad(self.module, lr=0.1, seed=seed, per_table={"b": {"lr": 0.2}})


class InBackward(DenseGradients):
    updates_in_backward = True

    def new_optimizer(self, seed):
        options = {"in_backward": True, "stochastic_rounding": False}
        return optim.RowwiseAdagrad(self.module, lr=0.1, seed=seed, **options)


class Fp8(Fused):
    @classmethod
    def table(cls, dim, name, dtype):
        return Table(ROWS, dim, name, torch.float8_e4m3fn)


class Host(Fused):
    """Every batch has more rows than the cache."""

    is_cached, exports = True, False

    @classmethod
    def table(cls, dim, name, dtype):
        return HostTable(ROWS, dim, name, dtype, cache_rows=CACHE_ROWS)


class Virtual(Host):
    @classmethod
    def table(cls, dim, name, dtype):
        # float() is 0, so the rows' times are the same in every run.
        return VirtualTable(dim, name, dtype=dtype, cache_rows=CACHE_ROWS, clock=float)

    def fill(self, seed):
        super().fill(seed)
        ids = torch.arange(seed, ROWS, 7)
        self.module.virtual_table("a").write(ids, torch.ones(len(ids), DIMS[0]))


class Quantized(Lookup):
    """Half of the first table's rows are pruned."""

    formats = ("int8", "int4", "int8")

    @classmethod
    def new_module(cls, device):
        shapes = zip((ROWS // 2, ROWS, ROWS), DIMS, "abc", strict=True)
        remappings = {"a": torch.arange(ROWS) // 2}
        tables = [Table(*shape) for shape in shapes]
        return QuantizedEmbeddingBags(tables, cls.formats, device=device, remappings=remappings)

    def fill(self, seed):
        keep = {"a": torch.randperm(ROWS, generator=generator_for(seed)) < ROWS // 2}
        source = DenseGradients(torch.device("cpu"), seed).module
        self.module.load_state_dict(quantize(source, self.formats, keep=keep).state_dict())


class Serving(Lookup):
    """Most ids of the keyed tables have no row."""

    exports = False

    @classmethod
    def new_module(cls, device, seed=0):
        tables = [VirtualTable(DIMS[0], "a"), VirtualTable(DIMS[1], "b"), Table(ROWS, DIMS[2], "c")]
        with torch.device("cpu"):
            source, generator = EmbeddingBags(tables, device="meta"), generator_for(seed)
            source.to_empty(device="cpu").weights[2].normal_(generator=generator)
            rows = torch.randn(ROWS // 3, DIMS[0], generator=generator)
            source.virtual_table("a").write(3 * torch.arange(len(rows)), rows)
            return quantize(source, Quantized.formats, device)

    def fill(self, seed):
        self.module.load_state_dict(self.new_module("cpu", seed).state_dict())


def is_gpu(device):
    return device is not None and device.type != "cpu"


def resident(device):
    return fbgemm.EmbeddingLocation["DEVICE" if is_gpu(device) else "HOST"]


def training_adapter(device, shapes, location=None, **options):
    computer = fbgemm.ComputeDevice["CUDA" if is_gpu(device) else "CPU"]
    location = resident(device) if location is None else location
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, location, computer) for rows, dim in shapes],
        device=device,
        bounds_check_mode=fbgemm.BoundsCheckMode.FATAL,
        **options,
    )


class FbgemmTraining(Lookup):
    trains = updates_in_backward = True
    location = None

    @classmethod
    def new_module(cls, device):
        rule = fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD
        shapes = [(ROWS, dim) for dim in DIMS]
        return training_adapter(device, shapes, cls.location, optimizer=rule, learning_rate=0.1)

    def weights(self):
        return self.module.split_embedding_weights()

    def check(self):
        self.module.bags.check()


class FbgemmCached(FbgemmTraining):
    is_cached, exports = True, False
    location = fbgemm.EmbeddingLocation.MANAGED_CACHING


class FbgemmWithoutOptimizer(FbgemmTraining):
    is_sparse, compiles_whole, updates_in_backward = True, False, False
    new_optimizer = SparseGradients.new_optimizer

    @classmethod
    def new_module(cls, device):
        return training_adapter(device, [(ROWS, 8)] * len(DIMS), optimizer=fbgemm.OptimType.NONE)


class FbgemmDense(Lookup):
    trains = loaded_by_torch = True
    new_optimizer, weights = DenseGradients.new_optimizer, FbgemmTraining.weights

    @classmethod
    def new_module(cls, device):
        shapes = [(ROWS, dim) for dim in DIMS]
        return fbgemm.DenseTableBatchedEmbeddingBagsCodegen(shapes, use_cpu=not is_gpu(device))


class FbgemmInference(Lookup):
    check = FbgemmTraining.check

    @classmethod
    def new_module(cls, device):
        kinds = zip("abc", DIMS, Quantized.formats, strict=True)
        return fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
            [(n, ROWS, dim, fbgemm.SparseType(kind), resident(device)) for n, dim, kind in kinds],
            device=device or "cpu",
            bounds_check_mode=fbgemm.BoundsCheckMode.FATAL,
        )

    def fill(self, seed):
        rows = quantize(DenseGradients(torch.device("cpu"), seed).module, Quantized.formats).weights
        self.module.assign_embedding_weights([(each[:, 4:], each[:, :4]) for each in rows])


class Softmax(Subject):
    refusals = (
        Mistake("logits", torch.Tensor.long, TypeError, "logits"),
        Mistake("temperature", lambda each: each[1:], ValueError, "temperature"),
    )

    @staticmethod
    def function(logits, temperature):
        return sampling.softmax(logits, temperature)

    def draw(self, generator):
        return {
            "logits": torch.randn(16, 300, generator=generator),
            "temperature": 0.5 + torch.rand(16, generator=generator),
        }

    def oversized(self):
        return self.inputs(0) | {"logits": torch.zeros((), device=self.device).expand(16, 2**31)}


class Sample(Softmax):
    fault = Mistake("logits", replacing(7, torch.nan), ValueError, "row 7")

    def check(self):
        sampling.check()

    @staticmethod
    def function(logits, temperature, seed):
        return sampling.sample(logits, temperature=temperature, top_k=50, top_p=0.9, seed=seed)

    def draw(self, generator):
        return super().draw(generator) | {"seed": torch.randint(2**40, (16,), generator=generator)}


class SampleWithOptions(Sample):
    fault = Mistake("history", replacing(7, 777), IndexError, "777")

    @staticmethod
    def function(logits, temperature, seed, history):
        options = {"output_tokens": history, "presence_penalty": 0.5, "logprobs": 2}
        return sampling.sample(logits, temperature=temperature, top_k=50, seed=seed, **options)[:4]

    def draw(self, generator):
        history = torch.randint(300, (16, 20), generator=generator)
        return super().draw(generator) | {"history": history}


class VerifyDrafts(Subject):
    fault = Mistake("ids", replacing(3, 777), IndexError, "777")
    refusals = (Mistake("ids", torch.Tensor.float, TypeError, "draft_token_ids"),)
    check = Sample.check

    @staticmethod
    def function(draft, ids, target):
        return sampling.chain_speculative_sampling(draft, ids, target, seed=1)

    def draw(self, generator):
        draft, target = (torch.rand(8, n, 300, generator=generator).softmax(2) for n in (2, 3))
        ids = torch.randint(300, (8, 2), generator=generator)
        return {"draft": draft, "ids": ids, "target": target}


class LayerNorm(Subject):
    differentiable = ("x", "weight", "bias")
    refusals = (
        Mistake("x", torch.Tensor.double, TypeError, r"\bx\b"),
        Mistake("weight", lambda each: each[1:], ValueError, "weight"),
    )
    function = staticmethod(rowwise.layer_norm)

    def draw(self, generator):
        shapes = {"x": (3, 5, 70), "weight": (70,), "bias": (70,)}
        return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}

    def oversized(self):
        return {name: x[..., :1].expand(*x.shape[:-1], 2**31) for name, x in self.inputs(0).items()}


class QuantizeRows(Subject):
    """It has several results, and no gradient."""

    function = staticmethod(rowwise.quantize_rows)

    def draw(self, generator):
        return {"x": torch.randn(6, 70, generator=generator)}


HEAD = 128  # with bf16, the size that an install compiles


class DeltaRule(Subject):
    tokens = (1, 70)
    refusals = (
        Mistake("q", lambda q: q[..., 1:], ValueError, r"\bq\b"),
        Mistake("v", torch.Tensor.long, TypeError, r"\bv\b"),
    )

    def draw(self, generator):
        q, k, v = torch.randn(3, *self.tokens, 2, HEAD, generator=generator).bfloat16()
        g, beta = torch.rand(2, *self.tokens, 2, generator=generator)
        return {"q": q.clone(), "k": k.clone(), "v": v.clone(), "g": -g / 10, "beta": beta.clone()}

    def oversized(self):
        per_token = {name: x for name, x in self.inputs(0).items() if x.shape[:2] == self.tokens}
        long = {n: x[:, :1].expand(-1, 2**31, *x.shape[2:]) for n, x in per_token.items()}
        return self.inputs(0) | long

    def check(self):
        delta_rule.check()


class Chunked(DeltaRule):
    differentiable = ("q", "k", "v", "g", "beta")
    fault = Mistake("cu_seqlens", replacing(1, 777), ValueError, "cu_seqlens")
    rule = staticmethod(delta_rule.chunk_gated_delta_rule)

    @classmethod
    def function(cls, q, k, v, g, beta, cu_seqlens):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return cls.rule(q, k, v, g, beta=beta, cu_seqlens=cu_seqlens, **options)

    def draw(self, generator):
        cut = int(torch.randint(1, self.tokens[1], (), generator=generator))
        return super().draw(generator) | {"cu_seqlens": torch.tensor([0, cut, self.tokens[1]])}


class Recurrent(Chunked):
    tokens = (1, 5)
    rule = staticmethod(delta_rule.fused_recurrent_gated_delta_rule)


class Decode(DeltaRule):
    tokens = (2, 1)
    written = ("state_pool",)
    fault = Mistake("state_indices", replacing(1, 777), IndexError, "777")

    @staticmethod
    def function(*inputs):
        update = delta_rule.fused_recurrent_gated_delta_rule_update
        return update(*inputs, use_qk_l2norm_in_kernel=True)

    def draw(self, generator):
        return super().draw(generator) | {
            "state_pool": torch.randn(3, 2, HEAD, HEAD, generator=generator),
            "state_indices": torch.randperm(3, generator=generator)[:2],
        }


class StatePass(DeltaRule):
    refusals = (Mistake("u", lambda u: u[:, 1:], ValueError, r"\bu\b"),)

    @staticmethod
    def function(k, w, u, g):
        return delta_rule.chunk_gated_delta_rule_fwd_h(k, w, u, g, output_final_state=True)

    def draw(self, generator):
        w, k, u, g, _ = super().draw(generator).values()
        return {"k": k / 16, "w": w / 16, "u": u, "g": g}


def binding(device, operator, variant):
    backend = "cpu" if not is_gpu(device) else "hip" if torch.version.hip else "cuda"
    return import_module(f"kernelgen.generated.{backend}.{operator}.{variant}")


class SortBinding(Subject):
    refusals = (Mistake("entries", torch.Tensor.int, TypeError, "entries"),)

    @classmethod
    def new_module(cls, device):
        sort = binding(device, "embedding", "sort").sort
        return Function(lambda entries: sort(entries, key_bits=10))

    def draw(self, generator):
        return {"entries": torch.randint(1024, (100,), generator=generator) << 32}


class SamplerBinding(Subject):
    """One entry returns floats and has no gradient. The other writes to an argument."""

    written = ("tokens",)
    refusals = (Mistake("tokens", torch.Tensor.float, TypeError, "tokens"),)

    @classmethod
    def new_module(cls, device):
        sampler = binding(device, "sampling", "sampler_fp32")
        filters = (True, None, 1.0, None, 0, None, 1.0)  # logits, at temperature 1, all kept

        def function(values, tokens):
            sampler.draw(values, *filters, None, 0.0, False, tokens, None, None, None, 7, None, 0)
            return sampler.filter_to_fp32(values, *filters, False)

        return Function(function)

    def draw(self, generator):
        values = torch.randn(16, 300, generator=generator)
        return {"values": values, "tokens": torch.zeros(16, dtype=torch.int64)}


SUBJECTS = (
    *(DenseGradients, SparseGradients, Fused, InBackward, Fp8, Host, Virtual, Quantized, Serving),
    *(FbgemmTraining, FbgemmCached, FbgemmWithoutOptimizer, FbgemmDense, FbgemmInference),
    *(Softmax, Sample, Chunked, Recurrent, Decode, StatePass, SortBinding, SamplerBinding),
    *(SampleWithOptions, VerifyDrafts),
    *(LayerNorm, QuantizeRows),
)


def subjects(where=lambda kind: True, among=SUBJECTS):
    """Runs a test once for each `kind` of subject that it applies to."""
    return pytest.mark.parametrize("kind", [*filter(where, among)], ids=lambda kind: kind.__name__)
