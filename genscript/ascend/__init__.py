"""What the C++ launchers of Ascend kernels need: the chips, and the arguments of a launch."""
