"""Choosing a kernel for a site, or Inductor, by rule or by timing."""
