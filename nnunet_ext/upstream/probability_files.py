"""The files of ``--save_probabilities``, as the installed nnU-Net's ``nnUNetv2_ensemble`` reads them."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ext.upstream import IS_NNUNET_2_9

PROBABILITY_SUFFIXES = (".npz", "_properties.json", ".pkl")  # The properties are JSON from 2.9, and a pickle before.


def write_probabilities(probabilities: np.ndarray, properties: dict[str, Any], directory: Path, case: str) -> None:
    """Write ``probabilities`` (class, z, y, x) and the case's ``properties``."""
    np.savez_compressed(directory / f"{case}.npz", probabilities=probabilities)
    if IS_NNUNET_2_9:
        from nnunetv2.utilities.serialization import save_properties

        save_properties(properties, str(directory / case))
    else:
        (directory / f"{case}.pkl").write_bytes(pickle.dumps(properties))
