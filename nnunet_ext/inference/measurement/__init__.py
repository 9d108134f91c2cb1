"""Measurements of a mask on its scan: volumes, intensities, RECIST axes and plausibility. No torch."""
