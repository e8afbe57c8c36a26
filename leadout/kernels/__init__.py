"""The compute kernels: one interface, a torch reference, and a back end for each kind of device."""
