"""Reading AOTAutograd's joint graph: the forward pass, and the backward nodes of a site."""
