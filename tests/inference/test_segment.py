import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import nnunet_ext
from tests.imaging.builders import assert_images_equal, make_ct_slices, make_image, save_dicom, save_image
from tests.inference.builders import make_cascade, make_model, make_scan, read_table, read_voxels


def predict_mask(source, out, model, settings=None):
    (mask,) = nnunet_ext.predict(str(source), str(out), str(model), settings).masks.values()
    return sitk.ReadImage(mask)


def test_segment_matches_predict_and_keeps_input(tmp_path, out):
    directory = make_model(tmp_path, plans={"image_reader_writer": "SimpleITKIOWithReorient"})
    steps = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"],
        "postprocessing_kwargs": [{"labels_or_regions": 2}],
    }
    (directory / "postprocessing.json").write_text(json.dumps(steps))
    nnunet_ext.export(str(directory), str(tmp_path / "model.zip"))
    image = sitk.DICOMOrient(make_image(make_scan().astype(np.float32), angle=0.2), "PRI")
    file = save_image(image, tmp_path / "scans" / "a.nrrd")
    expected, model = predict_mask(file, out, directory), nnunet_ext.load_model(str(tmp_path / "model.zip"))

    for mask in (nnunet_ext.segment(str(file), str(tmp_path / "model.zip")), nnunet_ext.segment(image, model)):
        assert_images_equal(mask, expected)
    assert (mask.GetSpacing(), mask.GetDirection()) == (image.GetSpacing(), image.GetDirection())
    assert_images_equal(image, sitk.ReadImage(file))
    raw = nnunet_ext.segment(image, model, nnunet_ext.Settings(model_postprocessing=False))
    assert (sitk.GetArrayFromImage(raw) == 2).sum() > (sitk.GetArrayFromImage(mask) == 2).sum() > 0


def test_segment_runs_cascade_on_dicom(tmp_path, out):
    model, series = make_cascade(tmp_path), save_dicom(make_ct_slices(make_scan()), tmp_path / "series")
    assert_images_equal(nnunet_ext.segment(series, model), predict_mask(series, out, model))


def test_segment_takes_channels_as_list_or_by_name(tmp_path, out):
    model = make_model(tmp_path, channels=("T1", "T2"))
    files = [save_image(make_scan(seed=seed), tmp_path / "scans" / f"a_000{seed}.nii.gz") for seed in (0, 1)]
    expected = predict_mask(tmp_path / "scans", out, model)
    for scan in (files[0], [make_image(make_scan(seed=0)), files[1]]):
        assert_images_equal(nnunet_ext.segment(scan, model), expected)


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIOWithReorient"])
def test_segment_returns_nibabel_image_for_nibabel_scan(tmp_path, out, reader):
    model = make_model(tmp_path, plans={"image_reader_writer": reader})
    file = save_image(sitk.DICOMOrient(make_image(make_scan(), angle=0.2), "PRI"), tmp_path / "scans" / "a.nii.gz")
    expected, mask = (
        nibabel.load(nnunet_ext.predict(file, out, model).masks["a"]),
        nnunet_ext.segment(nibabel.load(file), model),
    )
    np.testing.assert_array_equal(mask.dataobj, np.asarray(expected.dataobj), strict=True)
    np.testing.assert_array_equal(mask.affine, expected.affine)
    assert (
        len(nnunet_ext.measure(nibabel.load(file), mask, model / "dataset.json").lesions)
        == len(read_table(out / "lesions.csv"))
        > 0
    )


def test_segment_rejects_save_probabilities(model):
    with pytest.raises(nnunet_ext.UserError, match="save_probabilities"):
        nnunet_ext.segment(make_image(make_scan()), model, nnunet_ext.Settings(save_probabilities=True))


def test_segment_reads_png(tmp_path, scans, out):
    options = {"plans": {"image_reader_writer": "NaturalImage2DIO"}, "dataset": {"file_ending": ".png"}}
    model = make_model(tmp_path, "2d", patch=(16, 16), channels="RGB", **options)
    Image.fromarray((make_scan((20, 30, 3)) // 8 + 128).astype(np.uint8)).save(scans / "a_0000.png")
    nnunet_ext.predict(scans, out, model)
    mask = sitk.GetArrayFromImage(nnunet_ext.segment(scans / "a_0000.png", model))
    np.testing.assert_array_equal(mask, read_voxels(out / "a.png"), strict=True)


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (make_scan(), "Expected a SimpleITK image"),
        (make_image(make_scan() + 1024), "scan is not in Hounsfield units.*check_hounsfield=False"),
        (make_image(make_scan((20, 20))), "is a 2D image"),
        ([make_image(make_scan())] * 2, "has 2 channel"),
        ("scans", "contains 2 scans"),
    ],
)
def test_segment_rejects_invalid_scan(model, scans, scan, message, monkeypatch):
    save_image(make_scan(), scans / "b.nii.gz")
    monkeypatch.chdir(scans.parent)
    with pytest.raises(nnunet_ext.UserError, match=message):
        nnunet_ext.segment(scan, model)
