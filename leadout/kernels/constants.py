"""Numbers that every back end must agree on."""

PAGE_SIZE = 16  # tokens
FLOAT16_MAX = 65504.0  # a float16 cache saturates here, rather than hold an infinity
FLOAT8_MAX = 448.0  # and a float8 cache here
SCALE_BLOCK = 128  # inputs that share a scale, in a float8 weight with several scales a row
MXFP4_BLOCK = 32  # and in an MXFP4 weight
MXFP4_VALUES = tuple(
    sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)
)  # by code
INTEGER_BLOCK = 32  # inputs that share a step, in weights and tokens that are rounded to integers
DELTA_EPS = 1e-6  # added to the sum of squares that normalises the delta rule's queries and keys

# Clamped gating is (up + 1) * gate * sigmoid(CLAMP_SLOPE * gate), for gate <= limit and |up| <= limit.
CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702

# The noise for a token is SplitMix64, used as a counter-based generator:
#     stream = mix(mix(seed) + position * STRIDE)
#     bits   = mix(stream + token_id * STRIDE) >> 32
#     noise  = -log(-log((bits + 0.5) / 2**32))
STRIDE = 0x9E3779B97F4A7C15
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB
