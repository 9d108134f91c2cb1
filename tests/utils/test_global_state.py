import logging
import warnings

import pytest

from nnunet_ext.utils.global_state import override_mapping_item, suppress_dicom_warnings


@pytest.mark.parametrize("before", [{}, {"key": None}, {"key": "original"}])
def test_override_mapping_item_restores_entry_after_error(before):
    mapping = dict(before)
    with pytest.raises(KeyError), override_mapping_item(mapping, "key", "override"):
        assert mapping == {"key": "override"}
        raise KeyError
    assert mapping == before


def test_suppress_dicom_warnings_lasts_until_last_exit(caplog, recwarn):
    def emit_warning(name):
        logging.getLogger("pydicom").warning(name)
        warnings.warn_explicit(name, UserWarning, "valuerep.py", 1, module="pydicom.valuerep")

    first, second = suppress_dicom_warnings(), suppress_dicom_warnings()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    emit_warning("hidden")
    second.__exit__(None, None, None)
    emit_warning("shown")
    assert caplog.messages == [str(warning.message) for warning in recwarn] == ["shown"]
