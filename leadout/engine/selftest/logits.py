"""Checks that the reference pair's logits have the same bits by every path through the engine."""

from dataclasses import replace

import torch
from torch import Tensor

from leadout.engine.engine import Engine
from leadout.engine.request import Request
from leadout.engine.selftest.device import Device
from leadout.engine.selftest.item import Finding
from leadout.engine.selftest.models import load_engine
from leadout.engine.selftest.traffic import (
    Traffic,
    assert_mixed_acceptance,
    make_request,
    scripted_acceptance,
)
from leadout.engine.worker.cuda_graph import GraphExecutor
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.interface import SamplingMetadata

_WATCHED_SEED = 7777


class _LogitsKeeper:
    """Has `kernels` copy out the logits that one request's reply is sampled from. Graphs capture the copy.

    A rejected draft token's logits, and the drafter's, are overwritten by the pass that settles the token.
    """

    def __init__(self, device: Device) -> None:
        self.kernels = GpuKernels(device.gpu, device.dtype)
        self._sample = self.kernels.sample
        self.kernels.sample = self._keep_and_sample  # type: ignore[method-assign]
        self._prompt_length = device.sizes.check_prompt_length
        self._reply_length = device.sizes.check_reply_length
        self._kept: Tensor | None = None  # [reply length + 1, vocabulary]. The last row takes all the others.

    def _keep_and_sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        if self._kept is None:  # in a profile run, before any graph is captured
            self._kept = logits.new_zeros(self._reply_length + 1, logits.shape[1])
        index = metadata.positions - self._prompt_length
        is_watched = (metadata.seeds == _WATCHED_SEED) & (index >= 0) & (index < self._reply_length)
        self._kept.index_copy_(0, torch.where(is_watched, index, self._reply_length), logits)
        return self._sample(logits, metadata)

    @torch.inference_mode()
    def take_logits(self) -> Tensor:
        """Return the logits of the reply's tokens, [reply length, vocabulary], and forget them."""
        assert self._kept is not None
        logits = self._kept[:-1].to("cpu", copy=True)
        self._kept.fill_(torch.nan)
        return logits


def check_logits(device: Device) -> Finding:
    """Compare one reply's logits from decoding alone with those from every other path."""
    decoded, paths = _with_graphs(device)
    paths["eager decoding"] = (_decode_eagerly(device), decoded)
    if not decoded.isfinite().all() or not decoded.std():
        raise AssertionError("the decoded logits are not finite, or are all the same")

    # For each path, the first token whose logits differ.
    differences = {}
    for path, (logits, expected) in paths.items():
        differs = (logits != expected).any(dim=1).tolist()
        differences[path] = differs.index(True) if any(differs) else None
    wrong = [f"{path} from row {row}" for path, row in differences.items() if row is not None]
    figures = {"first_difference": differences}
    if wrong:
        return Finding(f"decoding's logits differ in {', and in '.join(wrong)}", figures, passed=False)
    return Finding(f"decoding's logits have the same bits in {', '.join(paths)}", figures)


def _with_graphs(device: Device) -> tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]:
    """Return the logits from decoding, and for each other path its logits and those that they must equal."""
    sizes = device.sizes
    keeper = _LogitsKeeper(device)
    engine, _ = load_engine(device, sizes.pair, keeper.kernels, **sizes.check_settings)
    if not isinstance(engine.target.executor, GraphExecutor):
        raise AssertionError("the engine has captured no graphs")
    watched = _watched_request(device, engine)
    reply = Traffic(engine, [watched]).finish()[watched.id]
    decoded = keeper.take_logits()

    # Enough others that verification takes a matmul's large tiles.
    num_others = sizes.check_settings["max_num_seqs"] - 1
    others = [
        make_request(engine, seed, sizes.prompt_length, sizes.check_reply_length, sampled=seed % 2 == 1)
        for seed in range(num_others)
    ]
    requests = [watched, *others]
    replies = Traffic(engine, requests).finish()
    paths = {"a batch": (keeper.take_logits(), decoded)}

    with scripted_acceptance(engine, requests, replies, sizes.tokens_per_step):
        traffic = Traffic(engine, requests, sizes.pair.block_size)
        traffic.finish()
    paths["verification"] = (keeper.take_logits(), decoded)
    if torch.equal(*paths["verification"]):
        assert_mixed_acceptance(traffic)

    # A prompt that ends with some of the reply gives the next token's logits by prefill.
    indices = sorted({len(reply) // 2, len(reply) - 1})
    for index in indices:
        Traffic(engine, [replace(watched, prompt=watched.prompt + reply[:index], max_tokens=1)]).finish()
    paths["prefill"] = (keeper.take_logits()[indices], decoded[indices])
    return decoded, paths


def _decode_eagerly(device: Device) -> Tensor:
    keeper = _LogitsKeeper(device)
    engine, _ = load_engine(
        device, device.sizes.pair, keeper.kernels, enforce_eager=True, **device.sizes.check_settings
    )
    Traffic(engine, [_watched_request(device, engine)]).finish()
    return keeper.take_logits()


def _watched_request(device: Device, engine: Engine) -> Request:
    sizes = device.sizes
    return make_request(
        engine, _WATCHED_SEED, sizes.check_prompt_length, sizes.check_reply_length, sampled=True
    )
