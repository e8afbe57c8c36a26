"""How time and memory grow with the context and with the streams, beside the work, over HTTP.

python -m benchmarks.growth
"""

from statistics import fmean

from benchmarks.serving import make_prompt, send_requests, serving
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.tools.bench.measurements import busy_time
from leadout.tools.bench.servers import Arm
from leadout.tools.bench.workloads import built_in

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXTS = (400, 4000)
STREAMS = (8, 80)
REPLY = {"max_tokens": 32, "ignore_eos": True}


def main() -> None:
    target = ResolvedConfig.resolve(EngineSettings(MODEL)).target
    config = target.config
    weight_bytes = target.cache_spec.weight_bytes
    width = config.hidden_size
    layers = config.num_hidden_layers
    cached_bytes = 4 * layers * width * config.num_key_value_heads // config.num_attention_heads  # a token
    layer_weights = weight_bytes / 2 - width * config.vocab_size

    with serving(f"--model={MODEL}", f"--draft-model={DRAFTER}") as served:
        auto = Arm("auto", served.server)
        bypass = Arm("bypass", served.server, 0)
        send_requests(auto, built_in("mix").take(1, 0))
        print("| context | s to the first token | GFLOP | ms a token | MB read | MB gained | MB of KV |")
        for length in CONTEXTS:
            before = served.memory()
            (reply,) = send_requests(bypass, [{"prompt": make_prompt(length, MODEL)} | REPLY])
            arithmetic = 2 * length * (layer_weights + layers * width * length)
            print(
                f"| {length:,} | {reply.latency - (reply.decode_time or 0):.1f} | {arithmetic / 1e9:,.0f} "
                f"| {1e3 * (reply.decode_time or 0) / (reply.tokens - 1):.0f} "
                f"| {(weight_bytes + length * cached_bytes) / 1e6:.0f} "
                f"| {(served.memory() - before) / 1e6:.0f} | {length * cached_bytes / 1e6:.0f} |",
                flush=True,
            )
        print("\n| streams | s for all | mean latency, s | MB gained |")
        for streams in STREAMS:
            # The same eight prompts, so that the work is in proportion. No prefix is shared.
            bodies = built_in("mix").take(8, 0) * (streams // 8)
            before = served.memory()
            replies = send_requests(auto, [body | REPLY for body in bodies])
            print(
                f"| {streams} | {busy_time(replies):.1f} | {fmean(reply.latency for reply in replies):.1f} "
                f"| {(served.memory() - before) / 1e6:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
