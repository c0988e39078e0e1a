"""The parts that Gluon kernels for sm_90 share."""
