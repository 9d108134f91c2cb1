"""The cases of a dataset, raw and preprocessed, and the provenance of the folds that are trained on them."""
