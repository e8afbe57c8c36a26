"""Random integer weights in every layout, for the back ends' tests."""

import torch
from hypothesis import strategies as st

from leadout.kernels.integer import IntegerLayout, IntegerRows, IntegerWeight

K_QUANTS = [
    IntegerLayout(4, 256, torch.float16, "value", 32),
    IntegerLayout(5, 256, torch.float16, "value", 32),
    IntegerLayout(6, 256, torch.float16, "midpoint", 16),
    IntegerLayout(6, 64, torch.float16, "midpoint", 16),  # a shard that begins within a group
]
layouts = st.sampled_from(K_QUANTS) | st.builds(
    IntegerLayout,
    bits=st.sampled_from([4, 5, 8]),
    group_size=st.sampled_from([32, 64, 128, 1 << 30]),
    scale_dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    zero_point=st.sampled_from(["midpoint", "code", "value"]),
    subgroup_size=st.just(0),
)


def random_rows(layout, num_rows, inputs, seed):
    """Rows that use every code, with weights of about 1. A K-quant needs a multiple of 32 inputs."""
    generator = torch.Generator().manual_seed(seed)
    typical_scale = 2.0**-layout.bits / (64 if layout.subgroup_size else 1)
    fields = {}
    for name, (length, dtype) in layout.fields(inputs).items():
        if dtype.is_floating_point:
            fields[name] = (typical_scale * torch.randn(num_rows, length, generator=generator)).to(dtype)
        elif dtype == torch.int8:
            fields[name] = torch.randint(-128, 128, (num_rows, length), generator=generator).to(dtype)
        elif name == "zero_points":
            fields[name] = torch.randint(2**layout.bits, (num_rows, length), generator=generator).to(dtype)
    codes = torch.randint(2**layout.bits, (num_rows, inputs), generator=generator).byte()
    return IntegerRows(layout, codes, **fields)


def as_weight(rows, num_experts=None):
    """An `IntegerWeight` that gives these rows in two uneven batches."""
    num_rows, inputs = rows.codes.shape
    batches = [
        IntegerRows(rows.layout, *(None if field is None else field[batch] for field in rows[1:]))
        for batch in (slice(0, num_rows // 3), slice(num_rows // 3, None))
    ]
    shape = (num_experts, num_rows // num_experts, inputs) if num_experts else (num_rows, inputs)
    return IntegerWeight(rows.layout, shape, [batch for batch in batches if len(batch.codes)])
