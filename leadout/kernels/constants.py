"""Numbers that every back end must agree on."""

PAGE_SIZE = 16  # tokens in a page of the KV cache

# A narrow KV cache saturates at these values, rather than hold an infinity.
FLOAT16_MAX = 65504.0
FLOAT8_MAX = 448.0

# How many consecutive inputs share one scale.
SCALE_BLOCK = 128  # in a block-scaled FP8 weight
MXFP4_BLOCK = 32  # in an MXFP4 weight
QUANT_GROUP_SIZE = 32  # in weights and activations that are quantized to integers

# The value of each 4-bit MXFP4 code.
MXFP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

DELTA_EPS = 1e-6  # added to the sum of squares in the L2 norm of Gated DeltaNet's queries and keys

# The clamped SwiGLU of gpt-oss is (up + 1) * gate * sigmoid(CLAMP_SLOPE * gate), after clamping to
# gate <= CLAMP_LIMIT and |up| <= CLAMP_LIMIT.
CLAMP_LIMIT = 7.0
CLAMP_SLOPE = 1.702

# The Gumbel noise for a token comes from SplitMix64, used as a counter-based generator:
#     stream = mix(mix(seed) + position * SPLITMIX_GAMMA)
#     bits   = mix(stream + token_id * SPLITMIX_GAMMA) >> 32
#     noise  = -log(-log((bits + 0.5) / 2**32))
SPLITMIX_GAMMA = 0x9E3779B97F4A7C15
SPLITMIX_MULTIPLIER_1 = 0xBF58476D1CE4E5B9
SPLITMIX_MULTIPLIER_2 = 0x94D049BB133111EB
