"""The command line, ``python -m mxnet_dropblock``."""

from __future__ import annotations

import argparse
import re
import secrets
import sys
import warnings

from ._cli import doctor


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([,x][1-9]\d*){0,4}", text):
        raise argparse.ArgumentTypeError(f"must be sizes like 14,14 or 14x14, got {text!r}")
    return tuple(map(int, re.split("[,x]", text)))


def _fractions(text: str) -> tuple[float, ...]:
    if not re.fullmatch(r"\d*\.?\d+([,x]\d*\.?\d+)*", text):
        raise argparse.ArgumentTypeError(f"must be shares like 0.3 or 0.3,1, got {text!r}")
    return tuple(map(float, re.split("[,x]", text)))


def _planes(text: str) -> int:
    if not re.fullmatch(r"\d{1,3}", text) or not 1 <= int(text) <= 256:
        raise argparse.ArgumentTypeError(f"must be from 1 to 256, got {text!r}")
    return int(text)


def _show(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    # These imports are not at the top of the file, because doctor must run without MXNet.
    import mxnet as mx

    from ._cli.show import show

    seed = secrets.randbits(64) if args.seed is None else args.seed
    rate = "p" if args.count is None else "count"
    block = "block_fraction" if args.block_fraction else "block_size"
    options = {name: getattr(args, name) for name in (rate, block, "edges")}
    try:
        show(args.shape, args.planes, args.output, seed=seed, calibrate=not args.paper, **options)
    except (ValueError, OSError, mx.MXNetError) as error:
        parser.error(str(error).strip().splitlines()[-1].replace("DropblockGenMask: ", ""))


def _run_on_files(args: argparse.Namespace) -> None:
    from ._cli import graphs

    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
        # Gluon gives this warning for each SymbolBlock.
        warnings.filterwarnings("ignore", "Cannot decide type")
        try:
            if args.command == "plan":
                print(graphs.plan(args.model, args.shape, args.recipe))
            else:
                graphs.strip(args.source, args.target)
        except (ValueError, OSError) as error:
            sys.exit(f"error: {error}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m mxnet_dropblock")
    commands = parser.add_subparsers(dest="command", required=True)

    show = commands.add_parser("show", help="draw masks, and print the fraction that they drop")
    show.add_argument(
        "--shape",
        type=_sizes,
        default="14,14",
        help="one or two sizes for a feature map, or the shape of a whole channels-first tensor "
        "(default: 14,14)",
    )
    rate, block = show.add_mutually_exclusive_group(), show.add_mutually_exclusive_group()
    rate.add_argument(
        "-p", "--p", type=float, default=0.1, help="the fraction to drop (default: 0.1)"
    )
    rate.add_argument("--count", type=int, help="drop exactly this many blocks on each plane")
    block.add_argument(
        "--block-size",
        type=_sizes,
        default="7",
        help="the size of a block, such as 7 or 3x5 (default: 7)",
    )
    block.add_argument(
        "--block-fraction",
        type=_fractions,
        help="the size of a block as a fraction of the map's size",
    )
    show.add_argument(
        "--edges",
        choices=("inside", "centered", "uniform"),
        default="inside",
        help="where a block may lie (default: inside)",
    )
    show.add_argument(
        "--paper", action="store_true", help="use the paper's formula, as calibrate=False does"
    )
    show.add_argument("--seed", type=int, help="the seed of the masks (default: random)")
    show.add_argument(
        "--planes", type=_planes, default=8, help="the number of planes to draw (default: 8)"
    )
    show.add_argument(
        "-o", "--output", help="write the masks to this PNG file, and not to the terminal"
    )

    plan = commands.add_parser("plan", help="show what a recipe would do to each stage of a net")
    plan.add_argument("model", help="a symbol file, or a name in MXNet's or GluonCV's model zoo")
    plan.add_argument(
        "--shape",
        type=_sizes,
        default="3,224,224",
        help="the shape of one input sample (default: 3,224,224)",
    )
    plan.add_argument("--recipe", default="auto", help="a recipe of add_dropblock (default: auto)")

    strip = commands.add_parser(
        "strip", help="copy a symbol file without DropBlock, for plain MXNet"
    )
    strip.add_argument("source", help="the symbol file to read, such as net-symbol.json")
    strip.add_argument("target", help="the file to write")

    commands.add_parser("doctor", help="check the installation, and name the remedy for a fault")

    args = parser.parse_args()
    if args.command == "doctor":
        raise SystemExit(doctor.main())
    if args.command == "show":
        _show(show, args)
    else:
        _run_on_files(args)


if __name__ == "__main__":
    main()
