"""The commands about this machine: `mylib doctor` and `mylib build`."""
