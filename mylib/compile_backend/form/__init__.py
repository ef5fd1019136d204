"""An ATen graph read as terms, in which equal spellings are equal."""
