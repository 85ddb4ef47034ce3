"""The real training loop on a pretended GPU, whose tensors have shapes and no values.

It shows device mismatches, waits for the device, peak memory and every kernel, for any model and any number
of workers. It cannot show values, a real kernel's limits, races between streams, fragmentation or NCCL.
It leans on many private parts of PyTorch and DeepSpeed, so it runs in processes of its own.
"""
