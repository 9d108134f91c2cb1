"""Count the held-out real scans that the intensity check accepts, on the training scale and on wrong scales.

python measurements/intensity_check.py

Each cohort is split in half. The first half, on one scale, is the training data; the second is tested on every scale.
"""

import numpy as np
import SimpleITK as sitk
from inputs import find_real_data

from nnunet_ext.imaging.hounsfield import compute_scan_intensities, summarize_intensities
from nnunet_ext.imaging.reading import read_image

MAX_CASE_COUNT = 200
COHORTS = {
    "liver CT, windowed": "Dataset031_LiverSmall/imagesTr",
    "lung nodule crops": "lidc/nodules/images",
    "hippocampus MRI": "Dataset004_Hippocampus/imagesTr",
}
SCALES = {
    "original": lambda array: array,
    "+1024": lambda array: array + 1024,
    "0-255": lambda array: np.rint((array - array.min()) / np.ptp(array) * 255),
    "z-scores": lambda array: (array - array.mean()) / array.std(),
}


def main() -> None:
    for cohort, directory in COHORTS.items():
        scans = {scale: [] for scale in SCALES}
        for path in sorted(find_real_data(directory).glob("[!.]*"))[:MAX_CASE_COUNT]:
            array = sitk.GetArrayFromImage(read_image(path)).astype(np.float32)
            for scale, transform in SCALES.items():
                scans[scale].append(compute_scan_intensities(transform(array)))
        split = len(scans["original"]) // 2
        print(f"{cohort}: {split} training and {len(scans['original']) - split} test scans")
        for training_scale in SCALES:
            profile = summarize_intensities(scans[training_scale][:split])
            counts = (f"{scale} {sum(map(profile.accepts_scan, scans[scale][split:]))}" for scale in SCALES)
            print(f"  trained on {training_scale:9} ({len(profile.ranges):2} ranges) accepts: {', '.join(counts)}")


if __name__ == "__main__":
    main()
