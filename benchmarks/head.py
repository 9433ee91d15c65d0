"""Time `token_stats`, forward and backward, and its peak memory beyond its inputs, each case in a fresh process.

With entropy and top-3 it is compared with dense torch, where that fits. On CUDA, log-probs alone are also compared
with Liger's fused linear cross-entropy and Cut Cross-Entropy, where they are installed.
"""

from argparse import ArgumentParser
from importlib.util import find_spec

from benchmarks.isolation import isolated
from benchmarks.options import positive

# (tokens, hidden size, vocabulary)
CPU_SHAPES = ((1_600, 64, 151_936), (16_000, 64, 151_936))
CUDA_SHAPES = ((8_192, 896, 151_936), (8_192, 4_096, 151_936), (32_768, 4_096, 151_936))
RIVALS = {"liger_logprobs": "liger_kernel", "cce_logprobs": "cut_cross_entropy"}
DENSE_BYTES_PER_LOGIT = 7 * 4  # float32 tensors that are alive at once in the backward pass, and one to spare


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.head", description=__doc__)
    parser.add_argument("--repeats", type=positive, default=3, metavar="N", help="timed calls (default: %(default)s)")
    repeats = parser.parse_args().repeats
    machine = isolated("benchmarks.device:describe")
    print(machine)
    rivals = [case for case, package in RIVALS.items() if machine.cuda and find_spec(package)]

    for shape in CUDA_SHAPES if machine.cuda else CPU_SHAPES:
        tokens, width, vocabulary = shape
        print(f"\n{tokens:,} tokens, hidden size {width:,}, vocabulary {vocabulary:,}", flush=True)
        dense_fits = tokens * vocabulary * DENSE_BYTES_PER_LOGIT < machine.free_bytes
        _compare("rollgrad_stats", ["dense_stats"] if dense_fits else [], shape, repeats)
        if not dense_fits:
            print(f"  {'dense_stats':<18} does not fit: its logits alone are {tokens * vocabulary * 4 / 1e9:.1f} GB")
        if machine.cuda:
            _compare("rollgrad_logprobs", rivals, shape, repeats)


def _compare(ours: str, others: list[str], shape: tuple[int, int, int], repeats: int) -> None:
    seconds = {}
    for case in (ours, *others):
        seconds[case], extra_bytes = isolated("benchmarks.head_cases:measure", case, *shape, repeats)
        ratio = "" if case == ours else f"   rollgrad takes {seconds[ours] / seconds[case]:.2f} of this time"
        print(f"  {case:<18}{seconds[case] * 1e3:10,.1f} ms{extra_bytes / 1e6:10,.0f} MB{ratio}", flush=True)


if __name__ == "__main__":
    main()
