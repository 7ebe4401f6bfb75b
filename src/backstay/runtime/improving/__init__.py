"""The I/O side of `backstay.learning`: `rt.learning`, `rt.skills`, and the runs of proposals and evaluations."""
