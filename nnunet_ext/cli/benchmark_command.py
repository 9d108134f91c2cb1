"""``nnunet-ext benchmark``."""

import argparse
import sys

from nnunet_ext.benchmark.slurm_executor import SlurmExecutor
from nnunet_ext.cli import Commands
from nnunet_ext.cli.evaluate_command import add_report_options, get_report_options, print_summary
from nnunet_ext.cli.preprocess_command import add_budget_options, parse_budget
from nnunet_ext.trainers.papers import PAPERS
from nnunet_ext.utils.errors import UserError


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "benchmark",
        help="train several models on the same folds, and report which is best",
        description="Preprocess, train, validate and report. Repeating the command resumes it.",
    )
    add = parser.add_argument
    add("-d", required=True, metavar="ID", help="the dataset's ID or name")
    add("-c", metavar="CONFIG", help="the configuration of rows that name none, such as 3d_fullres or 2d")
    rows = parser.add_mutually_exclusive_group(required=True)
    rows.add_argument(
        "-tr", nargs="+", metavar="TRAINER[__PLANS[__CONFIG]]", help="the rows; the first is the baseline"
    )
    rows.add_argument("--paper", choices=PAPERS, help="train that paper's ablation table, with its recipe")
    add("--comparators", action="store_true", help="with --paper: add the other networks of the paper's tables")
    add("--stock", action="store_true", help="with --paper: add default nnU-Net, on its own plans")
    add("-p", nargs="+", metavar="PLANS", help="train rows that name no plans on each of these (default: nnUNetPlans)")
    add("-f", nargs="+", default=(), metavar="FOLD", help="the folds to train (default: all)")
    add("--seeds", type=int, default=1, metavar="N", help="train each row N times, and add the variance between runs")
    add("--length", metavar="LENGTH", help="the training length of all rows, such as 200steps or 50epochs")
    add("--ensemble", action="store_true", help="add a row with the mean of all rows' probabilities")
    add("-pretrained_weights", metavar="FILE", help="the checkpoint from which the _finetune trainers start")
    add("--test", nargs="?", const="", metavar="DATASET", help="score the dataset's test cases, or this dataset")
    add("--disable_tta", action="store_true", help="disable mirroring in the predictions for --test")
    add("--npz", action="store_true", help="save the probabilities, by which FROC ranks its marks")
    add("-device", choices=("cuda", "cpu", "mps"), help="the device of all tasks (default: the best one available)")
    add("-num_gpus", type=int, default=1, metavar="N", help="the number of GPUs for each training (default: 1)")
    add("--dry-run", action="store_true", help="print the plan and stop")
    add_report_options(parser)
    add_budget_options(parser, ("spacing", "patch", "batch", "width"))

    add, minutes, cpus = (
        parser.add_argument_group("on a cluster").add_argument,
        SlurmExecutor.minutes,
        SlurmExecutor.cpus,
    )
    add("--slurm", action="store_true", help="run each task as a Slurm job")
    add("--partition", metavar="NAME", help="the Slurm partition")
    add("--account", metavar="NAME", help="the Slurm account")
    add("--time", dest="minutes", type=int, metavar="MINUTES", help=f"until a job is requeued (default: {minutes})")
    add("--cpus", type=int, metavar="N", help=f"the number of CPUs for each job (default: {cpus})")
    add("--setup", action="append", metavar="COMMAND", help="a shell command to run first, such as 'module load cuda'")
    add("--sbatch", action="append", metavar="KEY[=VALUE]", help="a further option of sbatch, such as mem=64G")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from nnunet_ext.benchmark.run import run_benchmark

    outcome = run_benchmark(
        arguments.d,
        arguments.c,
        arguments.tr or (),
        output=arguments.output,
        paper=arguments.paper,
        comparators=arguments.comparators,
        stock=arguments.stock,
        plans=arguments.p or (),
        seeds=arguments.seeds,
        length=arguments.length,
        executor=_create_slurm_executor(arguments),
        dry_run=arguments.dry_run,
        folds=arguments.f,
        ensemble=arguments.ensemble,
        test=arguments.d if arguments.test == "" else arguments.test,
        pretrained_weights=arguments.pretrained_weights,
        budget=parse_budget(arguments),
        device=arguments.device,
        gpus=arguments.num_gpus,
        npz=arguments.npz,
        mirror=not arguments.disable_tta,
        **get_report_options(arguments),
    )
    if arguments.dry_run:  # The printed plan already names the rows that cannot run.
        return int(bool(outcome.failures))
    if outcome.summary:
        print_summary(outcome.summary, arguments.output)
    for name, message in outcome.failures.items():
        print(f"nnunet-ext: {name} failed: {message}", file=sys.stderr)
    return int(bool(outcome.failures))


def _create_slurm_executor(arguments: argparse.Namespace) -> SlurmExecutor | None:
    keys = ("partition", "account", "minutes", "cpus", "setup")
    provided = {key: value for key in keys if (value := getattr(arguments, key)) is not None}
    if not arguments.slurm:
        if provided or arguments.sbatch:
            raise UserError("Slurm options such as --partition were passed without --slurm. Add it, or omit them.")
        return None
    pairs = (option.lstrip("-").partition("=") for option in arguments.sbatch or ())
    gpus = 0 if arguments.device == "cpu" else arguments.num_gpus
    return SlurmExecutor(**provided, gpus=gpus, options={key: value or True for key, _, value in pairs})
