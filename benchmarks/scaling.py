"""Time rollgrad at N and at ten times N prompts per step, each in a fresh process.

Time should grow at most tenfold, and peak memory hardly at all.
"""

from tempfile import TemporaryDirectory

from benchmarks.isolation import isolated
from benchmarks.options import positive, training_parser
from benchmarks.workloads import Workload

FACTOR = 10
PROMPT_TOKENS = 32
NEW_TOKENS = 16


def main() -> None:
    parser = training_parser("benchmarks.scaling", __doc__)
    parser.add_argument("--prompts", type=positive, default=4, metavar="N", help="(default: %(default)s)")
    args = parser.parse_args()
    print(isolated("benchmarks.device:describe"))
    print(f"{args.model}, {args.warmup} warm-up and {args.steps} timed steps\n", flush=True)

    measured = []
    for prompts in (args.prompts, FACTOR * args.prompts):
        workload = Workload((PROMPT_TOKENS,) * prompts, NEW_TOKENS)
        with TemporaryDirectory() as folder:
            job = isolated("benchmarks.staging:stage", args.model, workload, folder)
            one = isolated("benchmarks.with_rollgrad:measure", job, args.warmup, args.steps)
        print(f"{workload}: {one.seconds:.2f} s/step, {one.peak_bytes / 1e9:.2f} GB, length {one.mean_length:.2f}")
        measured.append(one)
    few, many = measured
    time, memory = many.seconds / few.seconds, many.peak_bytes / few.peak_bytes
    print(f"{FACTOR}x the prompts take {time:.2f}x the time and {memory:.2f}x the peak memory")


if __name__ == "__main__":
    main()
