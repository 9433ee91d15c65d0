"""The command-line options of the benchmarks that train."""

from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def natural(text: str) -> int:
    if int(text) < 0:
        raise ArgumentTypeError("must be at least 0")
    return int(text)


def training_parser(command: str, description: str | None) -> ArgumentParser:
    parser = ArgumentParser(
        f"python -m {command}", description=description, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=positive, default=2, metavar="N", help="timed steps (default: %(default)s)")
    parser.add_argument("--warmup", type=natural, default=1, metavar="N", help="untimed steps (default: %(default)s)")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        metavar="NAME",
        help="a folder, or a model in the local hub cache (default: %(default)s)",
    )
    return parser
