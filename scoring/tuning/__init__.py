"""Choose settings, or the detector, on val rows. Test rows never reach this package."""
