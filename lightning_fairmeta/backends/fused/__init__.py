"""The inner loop and its second-order reverse pass in compiled code, for MLPs on the CPU."""
