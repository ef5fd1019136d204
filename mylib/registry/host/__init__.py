"""The processor, the compiler and the cache folder of this machine."""
