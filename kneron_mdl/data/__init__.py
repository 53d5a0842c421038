"""Users' pictures, arrays, folders, labels and calibration samples."""
