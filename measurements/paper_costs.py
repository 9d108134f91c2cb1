"""The FLOPs in one fold of each paper's table, counted and not run: three times that of the forward passes.

    python measurements/paper_costs.py

Every recipe is planned on LiTS's geometry, from which the others differ little at a given patch size.
"""

import torch
from inputs import create_liver_fingerprint
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch.utils.flop_counter import FlopCounterMode

from nnunet_ext.benchmark.candidates import create_paper_candidates
from nnunet_ext.preprocessing.recipe_plans import create_recipe_plans
from nnunet_ext.trainers.papers import PAPERS
from nnunet_ext.trainers.reference_plans import create_liver_plans
from nnunet_ext.trainers.registry import get_trainer_class


def count_petaflop(name: str, plans: dict, configuration: str) -> float:
    trainer, manager = get_trainer_class(name), PlansManager(plans)
    settings = manager.get_configuration(configuration)
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        network = trainer.build_network_architecture(manager, settings, 1, 2)
        network(torch.empty(settings.batch_size, 1, *settings.patch_size))
    return 3 * counter.get_total_flops() * trainer.steps / 1e15


def main() -> None:
    plans, fingerprint = create_liver_plans(), create_liver_fingerprint()
    default = count_petaflop("nnUNetTrainerFast_1000epochs", plans, "3d_fullres")
    print(f"default nnU-Net on LiTS: {default:.0f} PFLOP")
    for paper in PAPERS:
        recipe, rows = PAPERS[paper].recipe, create_paper_candidates(paper)
        recipe_plans = create_recipe_plans(recipe, paper, plans, fingerprint)
        total = sum(count_petaflop(row.name, recipe_plans, recipe.configuration) for row in rows)
        steps = PAPERS[paper].steps
        print(f"{paper}: {len(rows)} rows of {steps:,} steps, {total:.0f} PFLOP, {total / default:.2f} of the default")


if __name__ == "__main__":
    main()
