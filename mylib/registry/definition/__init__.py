"""What has been declared of an op: its kernels, matchers, examples and backward."""
