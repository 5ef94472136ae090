"""Run directories, their manifests, and the files of steerings and calibrations."""
