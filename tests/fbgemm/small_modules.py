"""Small training adapters with known weights, and ways to train and compare them."""

import torch

from kernelgen import fbgemm
from kernelgen.fbgemm import ComputeDevice, EmbeddingLocation
from tests.quantized.oracle import sample

SHAPES = [(9, 4), (30, 12)]
# The next update of each depends on more than its rows: on the step, the seed, a sweep or a count.
RESUMED_OPTIONS = {
    "adam": {"optimizer": fbgemm.OptimType.ADAM},
    "fp16": {"weights_precision": fbgemm.SparseType.FP16},
    "average": {
        "optimizer": fbgemm.OptimType.EMAINPLACE_ROWWISE_ADAGRAD,
        "emainplace_mode": fbgemm.EmainplaceModeDefinition(step_ema=3),
    },
    "counter": {
        "optimizer": fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        "weight_decay_mode": fbgemm.WeightDecayMode.COUNTER,
        "counter_based_regularization": fbgemm.CounterBasedRegularizationDefinition(
            counter_halflife=7,
            learning_rate_mode=fbgemm.LearningRateMode.TAIL_ID_LR_DECREASE,
            max_counter_update_freq=4,
        ),
    },
}


def split(device="cpu", locations=("DEVICE", "DEVICE"), shapes=SHAPES, **options):
    specs = [
        (*shape, EmbeddingLocation[where], ComputeDevice.CUDA)
        for shape, where in zip(shapes, locations, strict=True)
    ]
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(specs, device=device, **options)
    for weights in module.split_embedding_weights():
        weights.copy_(torch.arange(weights.numel()).view(weights.shape).sin())
    return module


def train(modules, steps=3):
    for _ in range(steps):
        inputs = sample([9, 30], 4, modules[0].current_device)
        for module in modules:
            module(*inputs).square().sum().backward()


def assert_same(first, second):
    for method in ("split_embedding_weights", "split_optimizer_states"):
        ours, theirs = getattr(first, method)(), getattr(second, method)()
        torch.testing.assert_close(ours, theirs, check_device=False)
