"""The entry points. They stand outside `mylib`, whose import takes seconds and may fail."""
