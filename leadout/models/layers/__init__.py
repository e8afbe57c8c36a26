"""The layers that the model families share. Each loads its rank's shard of its weights as it is built.

Outside the kernels, layers use only operations that are exact for each element, such as adding, multiplying
and indexing. torch's reductions and activation functions are not batch-invariant.
"""
