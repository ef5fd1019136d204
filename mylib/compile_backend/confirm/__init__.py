"""Running a site beside the nodes that it would replace."""
