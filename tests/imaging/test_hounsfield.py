import contextlib

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.imaging.hounsfield import (
    check_hounsfield,
    check_scale,
    compute_scan_intensities,
    looks_like_hounsfield,
    summarize_intensities,
)
from nnunet_ext.imaging.reading import read_image
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import make_image


def make_phantom():
    """Return air, fat, soft tissue and bone, with noise."""
    means = np.repeat([-1000, -100, 40, 700], [40, 20, 36, 4])
    return means + np.random.default_rng(0).normal(0, 15, (6, 20, 100))


def pad_rows(array, value):
    return np.pad(array, ((0, 0), (3, 3), (0, 0)), constant_values=value)


CT = {
    "unchanged": lambda ct: ct,
    "padded": lambda ct: pad_rows(ct, -3024),
    "windowed": lambda ct: ct.clip(-100, 400),
    "narrowly windowed": lambda ct: ct.clip(-17, 201),
    "2D": lambda ct: ct[0],
}
NOT_CT = {
    "no intercept": lambda ct: (ct + 1024).clip(0),
    "no intercept, padded": lambda ct: pad_rows((ct + 1024).clip(0), -2000),
    "no intercept, unclipped": lambda ct: ct + 1000,
    "intercept twice": lambda ct: ct - 1024,
    "z-scores": lambda ct: (ct - ct.mean()) / ct.std(),
    "0 to 1": lambda ct: (ct - ct.min()) / np.ptp(ct),
    "0 to 255": lambda ct: (ct.clip(-160, 240) + 160) * 255 / 400,
    "wrapped around": lambda ct: ct.astype(np.int16).view(np.uint16),
    "blank": lambda ct: ct * 0,
}


@pytest.fixture(params=["phantom", "chest"])
def ct(request):
    if request.param == "phantom":
        return make_phantom()
    directory = request.getfixturevalue("real_data") / "lidc" / "dicom" / "LIDC-IDRI-0001"
    return sitk.GetArrayFromImage(read_image(directory))[:2].clip(-1024).astype(float)


def test_looks_like_hounsfield_accepts_ct(ct):
    assert [name for name, change in CT.items() if not looks_like_hounsfield(make_image(change(ct)))] == []


def test_looks_like_hounsfield_rejects_other_scales(ct):
    assert [name for name, change in NOT_CT.items() if looks_like_hounsfield(make_image(change(ct)))] == []
    with pytest.raises(UserError, match="x is not in Hounsfield units: its values run from 0 to 0"):
        check_hounsfield(make_image(np.zeros((3, 3))), "x")


def make_tissues(means, fractions, noise):
    return np.repeat(means, fractions) + np.random.default_rng(0).normal(0, noise, (6, 20, sum(fractions)))


def make_brain():
    return pad_rows(make_tissues([8, 28, 38, 70], [10, 40, 48, 2], 4), 0)


def test_looks_like_hounsfield_accepts_crops_and_skull_stripped_brain():
    bone, lung = (
        make_tissues([-90, 45, 300, 700, 1100], [5, 15, 20, 35, 25], 60),
        make_tissues([-870, -600], [98, 2], 40),
    )
    assert all(looks_like_hounsfield(make_image(crop)) for crop in (make_phantom()[..., 55:], bone, lung, make_brain()))


def test_looks_like_hounsfield_accepts_real_lung_crops(real_data):
    paths = sorted((real_data / "lidc" / "nodules" / "images").iterdir())
    assert [path.name for path in paths if not looks_like_hounsfield(sitk.ReadImage(path))] == []


def make_foreground(minimum, low, median, high, maximum):
    return {
        "min": minimum,
        "percentile_00_5": low,
        "median": median,
        "mean": median,
        "percentile_99_5": high,
        "max": maximum,
    }


MODELS = {
    "liver": (make_foreground(-986, -17, 100, 198, 5475), {"ct"}),
    "aorta": (make_foreground(-900, 50, 250, 550, 3000), {"ct"}),
    "bone": (make_foreground(-1000, 100, 500, 1500, 3000), {"ct", "all bone"}),
    "pet": (make_foreground(0.1, 1, 5, 51, 300), {"ct", "suv"}),
    "trained without intercept": (make_foreground(30, 1000, 1120, 1220, 4000), {"no intercept"}),
    "trained on 0 to 255": (make_foreground(0, 80, 160, 230, 255), {"0 to 255"}),
    "trained on z-scores": (make_foreground(-1, 0.4, 0.7, 1.2, 3), {"z-scores", "0 to 1", "suv"}),
}


@pytest.mark.parametrize("model", MODELS)
def test_check_scale_without_profile_uses_foreground_statistics(model):
    scans = {name: NOT_CT[name](make_phantom()) for name in ("no intercept", "0 to 255", "z-scores", "0 to 1")}
    scans |= {"ct": make_phantom(), "all bone": make_tissues([300, 700], [50, 50], 60)}
    scans |= {
        "suv": make_tissues([0, 0.6, 2, 30], [60, 30, 9, 1], 0.1).clip(0),
        "mri": abs(make_tissues([0, 2400], [5, 5], 90)),
    }
    accepted = set()
    for name, array in scans.items():
        with contextlib.suppress(UserError):
            check_scale(make_image(array), MODELS[model][0], name)
            accepted.add(name)
    assert accepted == MODELS[model][1]


def test_looks_like_hounsfield_rejects_real_mri(real_data):
    for path in sorted((real_data / "Dataset004_Hippocampus" / "imagesTr").iterdir())[:20]:
        assert not looks_like_hounsfield(read_image(path))


def test_looks_like_hounsfield_rejects_mri_with_ringing():
    slab = np.random.default_rng(0).uniform(200, 900, (20, 20, 20))
    scan = sitk.Expand(make_image(np.pad(slab, 10)), [2] * 3, sitk.sitkBSpline)
    assert sitk.GetArrayViewFromImage(scan).min() < -50
    assert not looks_like_hounsfield(scan)


def make_profile(*arrays):
    return summarize_intensities(map(compute_scan_intensities, arrays))


def is_accepted(array, foreground, *profiles):
    try:
        check_scale(make_image(array), foreground, "x", profiles)
    except UserError:
        return False
    return True


def make_scaled_scans(gain=1.0):
    """Return one phantom on several scales, and two other modalities. ``gain`` varies the scans between patients."""
    ct = np.where(make_phantom() > 300, make_phantom() * gain, make_phantom())
    scans = {name: NOT_CT[name](ct) for name in ("no intercept", "0 to 255", "z-scores")}
    suv = make_tissues([0, 0.6, 2, 30], [60, 30, 9, 1], 0.1).clip(0) * gain
    return scans | {"ct": ct, "suv": suv, "becquerel": suv * 4000}


@pytest.mark.parametrize("scale", make_scaled_scans())
def test_check_scale_with_profile_accepts_only_the_training_scale(scale):
    profile = make_profile(*(make_scaled_scans(gain)[scale] for gain in (0.9, 1.1)))
    assert [name for name, array in make_scaled_scans(1.5).items() if is_accepted(array, {}, profile)] == [scale]


def test_check_scale_with_windowed_ct_profile_accepts_unwindowed_ct():
    profile = make_profile(make_phantom().clip(-40, 160))
    assert [name for name, array in make_scaled_scans().items() if is_accepted(array, {}, profile)] == ["ct"]


@given(st.lists(st.tuples(st.floats(-3000, 3000), st.just(0) | st.floats(0.001, 50)), min_size=1, max_size=6))
def test_check_scale_accepts_every_training_scan(transforms):
    arrays = [make_phantom()[:2] * gain + offset for offset, gain in transforms]
    profile = make_profile(*arrays)
    assert profile == make_profile(*arrays[::-1])
    assert all(is_accepted(array[::-1, :, ::-1].T, {}, profile) for array in arrays)


@pytest.mark.parametrize("has_profile", [True, False])
def test_check_scale_rejects_rescaled_scan_for_bone_model(has_profile):
    head = make_tissues([-950, 0, 1100, 2200], [40, 45, 13, 2], 50).clip(-1000)
    foreground = make_foreground(900, 975, 1110, 2280, 5000) | {"mean": 1240}
    profiles = [make_profile(head)] * has_profile
    assert is_accepted(head, foreground, *profiles)
    assert not is_accepted((head + 1000) / 3, foreground, *profiles)
