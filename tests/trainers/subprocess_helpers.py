"""The functions that tests run in other processes."""

import json
import os
import signal
import sys

import timm  # noqa: F401  The fork server imports this and TensorBoard once for all processes.
import torch
import torch.utils.tensorboard
from nnunetv2.evaluation import evaluate_predictions
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed

from nnunet_ext.acceleration.patching import accelerate_network
from nnunet_ext.trainers.losses import DeepSupervisionLoss
from nnunet_ext.trainers.registry import get_trainer_class
from tests.architectures.contract import create_spec
from tests.trainers.cohort import THREADS_FOR_PROCESSES, call_before_step, make_trainer

LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


class nnUNetTrainerKilled(get_trainer_class("nnUNetTrainerDenseBiFPN_paper_seed5")):
    """Short epochs, and a checkpoint after every step, so that kills occur in all parts of the loop."""

    steps = None
    seconds_between_checkpoints = 0

    def initialize(self):
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 12, 6, 2
        super().initialize()


def resume_training(environment, step_pipe):
    os.environ.update(environment)
    os.setpgrp()
    torch.set_num_threads(1)
    trainer = make_trainer(nnUNetTrainerKilled, "2d", resume=True)
    call_before_step(trainer, trainer.step + 2, step_pipe.recv)  # The test may be slow to send its signal.
    train_step = trainer.train_step
    trainer.train_step = lambda batch: step_pipe.send(trainer.step) or train_step(batch)
    trainer.run_training()


def compute_gradients(names, samples=None):
    """Return each network's gradient on ``samples`` of a fixed batch, or under DDP on this rank's sample."""
    gradients, ddp = {}, samples is None
    samples = [distributed.get_rank()] if ddp else samples
    for name in names:
        torch.manual_seed(0)
        trainer = get_trainer_class(name)
        network = accelerate_network(trainer.network_class(create_spec(2, widths=(4, 8, 8)), **trainer.network_options))
        images, target = torch.randn(2, 1, 16, 16)[samples], torch.randint(3, (2, 1, 16, 16))[samples]
        supervision = network.decoder.supervision
        loss = DeepSupervisionLoss(trainer.loss_class(batch_dice=True, ddp=ddp), [weight for _, weight in supervision])
        wrapped = torch.nn.parallel.DistributedDataParallel(network) if ddp else network
        for _ in range(2):  # DDP detects an unused parameter in the second step.
            network.zero_grad()
            loss(wrapped(images), [target] * len(supervision)).backward()
        gradients[name] = torch.cat([parameter.grad.flatten() for parameter in network.parameters()]).tolist()
    return gradients


def redirect_ddp_to_cpu():
    """nnU-Net's DDP assumes CUDA. Here its trainer gets the CPU, and its process pools get threads."""
    torch.set_num_threads(1)
    module = sys.modules[nnUNetTrainer.__module__]
    module.DDP = lambda network, **_: torch.nn.parallel.DistributedDataParallel(network)
    torch.cuda.set_device = lambda device: None
    nnUNetTrainer.device = property(lambda self: torch.device("cpu"), lambda self, device: None)
    module.multiprocessing = evaluate_predictions.multiprocessing = THREADS_FOR_PROCESSES


def run_as_rank(rank, directory, environment, function, *arguments):
    os.environ.update(environment, NNUNET_EXT_FLOAT32="1", GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE)
    redirect_ddp_to_cpu()
    distributed.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    (directory / f"{rank}.json").write_text(json.dumps(function(*arguments)))
    distributed.destroy_process_group()


def run_torchrun_node(environment, argv):
    """Run one ``torchrun`` agent. Its worker runs the script in a fork, which saves the imports."""
    from torch.distributed.run import main

    os.environ.update(environment, GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE)
    redirect_ddp_to_cpu()
    init_process_group = distributed.init_process_group
    distributed.init_process_group = lambda init_method, **_: init_process_group("gloo", init_method)
    torch.set_num_interop_threads = lambda count: None
    sys.modules[nnUNetTrainer.__module__].MetaLogger.plot_progress_png = lambda self, directory: None
    main(["--start-method", "fork", "--run-path", *argv])


def start_repeatedly(count):
    results_directory, outcomes = os.environ["nnUNet_results"], []
    for index in range(count):
        os.environ["nnUNet_results"] = f"{results_directory}/{index}"
        trainer = make_trainer("nnUNetTrainerFast_1steps", "2d", device="cuda")
        trainer.run_training()
        outcomes.append((trainer.seed, sum(parameter.sum().item() for parameter in trainer.network.parameters())))
    return outcomes


def train_until_signal(name, rank=None, step=None, signal_number=None):
    trainer = make_trainer(name, resume=True, device="cuda")
    if trainer.rank == rank:
        call_before_step(trainer, step, lambda: signal.raise_signal(signal_number))
    trainer.run_training()
    trainer.perform_actual_validation()
    return [parameter.sum().item() for parameter in trainer.network.parameters()]


def train_with_infinite_loss(rank):
    """On ``rank``, the loss of the second step is infinite although its gradient is finite."""
    trainer = make_trainer("nnUNetTrainerFast_3steps", device="cuda")
    trainer.initialize()
    loss = trainer.loss
    trainer.loss = lambda *inputs: loss(*inputs) + (torch.inf if (trainer.rank, trainer.step) == (rank, 1) else 0)
    trainer.run_training()
    return trainer.progress.skipped_steps, [parameter.sum().item() for parameter in trainer.network.parameters()]


def get_error_message(name):
    try:
        make_trainer(name, device="cuda").run_training()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
