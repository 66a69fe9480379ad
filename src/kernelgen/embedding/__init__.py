"""Trainable embedding tables. A training step goes down this list:

    bags.py            the module that users see
    engine.py          owns its parts, and runs a forward pass; torch_ops.py does so under a tracer
    autograd.py        turns each output's gradient into a batch (batch.py)
    recorder.py        keeps the batches of fused tables, and shows them as each table's `.grad`
    updater.py         applies them to the tables

gradients.py has the kernels that sum a batch's gradients, for ordinary tables and for norms.
replicas.py keeps fused tables in step across ranks, by the messages of exchange.py, and
data_parallel.py does that for DistributedDataParallel.
"""
