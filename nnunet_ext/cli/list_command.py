"""``nnunet-ext list``."""

import argparse

from nnunet_ext.cli import Commands
from nnunet_ext.trainers.name_parser import GRAMMAR, MAIN_TRAINERS, PREFIX
from nnunet_ext.trainers.papers import COMPARATORS, PAPERS
from nnunet_ext.utils.errors import UserError

_SUFFIXES = f"""\
Names read {GRAMMAR}
  _paper                also the paper's optimizer, schedule, length, augmentation, batch norm and threshold
  _Muon                 the optimizer and schedule that need the fewest steps
  _lr<X>                the peak learning rate, as in _lr3e-4 or _lr25e-4
  _finetune             for -pretrained_weights: a warm-up to a tenth of the learning rate
  _NoMirroring          for labels with a left and a right
  _<N>epochs, _<N>steps the length of training; an epoch has 250 steps
  _seed<N>              a repeatable run, in its own results directory
Without a network, as in {PREFIX}_200steps, the trainer is upstream nnU-Net: the baseline.
nnU-Net's other trainers and yours accept the suffixes from _lr<X> on, as in {PREFIX}DA5_200steps."""


def add_parser(commands: Commands) -> None:
    summary = "show the trainers and their variants, or their size on a dataset's plans"
    parser = commands.add_parser("list", help=summary, description=summary)
    parser.add_argument("-d", metavar="ID", help="the dataset's ID or name")
    parser.add_argument("-c", metavar="CONFIG", help="the configuration, such as 3d_fullres")
    parser.add_argument("-p", metavar="PLANS", default="nnUNetPlans", help="the plans name (default: %(default)s)")
    parser.add_argument("-tr", metavar="TRAINER", nargs="+", help="the trainers to summarize (default: the main five)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.d and arguments.c:
        _print_model_sizes(arguments)
        return
    if arguments.d or arguments.c or arguments.tr:
        raise UserError(f"Model sizes require both -d and -c, got -d {arguments.d} and -c {arguments.c}.")
    print(f"{PREFIX + 'Fast':25} the network that the plans name, with nnU-Net's loss, on the accelerated path")
    for paper in PAPERS.values():
        print(f"{paper.trainer:25} {paper.title}: {paper.summary}")
        for variant, details in paper.variants.items():
            print(f"  _{variant:22} {details.summary}")
    for name, summary in COMPARATORS.items():
        print(f"{PREFIX + name:25} for comparison: {summary}")
    print(f"  _{'TGUNet, _MSFANet, ...':22} one of these with that paper's loss, and with _paper its schedule")
    print(f"\n{_SUFFIXES}")


def _print_model_sizes(arguments: argparse.Namespace) -> None:
    from nnunet_ext.trainers.model_summary import list_trainers

    names = arguments.tr or MAIN_TRAINERS
    sizes = list_trainers(arguments.d, arguments.c, arguments.p, names)
    width = max(map(len, names))
    print(f"{'trainer':{width}}  parameters  tensors in a step  on a GPU")
    for name, size in sizes.items():
        tensor_gib, gpu_gib = size.training_bytes / 2**30, size.gpu_bytes / 2**30
        print(f"{name:{width}}  {size.parameters / 1e6:8.2f} M  {tensor_gib:14.1f} GB  {gpu_gib:5.1f} GB")
    print("\nBoth are estimates. A GPU needs a third more than the tensors, and 1 GB for the CUDA context.")
